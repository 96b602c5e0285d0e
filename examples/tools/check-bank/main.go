// Check-bank says whether a history of the bank's clients is strictly serializable, by Porcupine.
//
// It reads one operation a line from standard input, as JSON. One without an amount is a read of its accounts. With
// an amount it is a payment to its one account, or a transfer from the first to the second. Accounts that
// operations connect are checked together, as one linearizable object.
package main

import (
	"encoding/json"
	"fmt"
	"os"
	"reflect"
	"time"

	"github.com/anishathalye/porcupine"
)

type book struct {
	N, Balance int64
}

type books = map[string]book

type operation struct {
	Accounts     []string
	Call, Return int64
	Amount       *int64
	Accepted     bool
	// What the client saw of each account.
	Books []book
}

// apply gives the books of an operation's accounts after it, and whether it was accepted.
func apply(before books, it operation) ([]book, bool) {
	after := make([]book, len(it.Accounts))
	for place, account := range it.Accounts {
		after[place] = before[account]
	}
	if it.Amount == nil {
		return after, false
	}
	changes := []int64{*it.Amount}
	if len(after) == 2 {
		changes = []int64{-*it.Amount, *it.Amount}
	}
	accepted := after[0].Balance+changes[0] >= 0
	for place, change := range changes {
		after[place].N++
		if accepted {
			after[place].Balance += change
		}
	}
	return after, accepted
}

var model = porcupine.Model{
	Init:  func() any { return books{} },
	Equal: reflect.DeepEqual,
	Step: func(state, input, _ any) (bool, any) {
		before, seen := state.(books), input.(operation)
		changed, accepted := apply(before, seen)
		if accepted != seen.Accepted || !reflect.DeepEqual(changed, seen.Books) {
			return false, before
		}
		if seen.Amount == nil {
			return true, before
		}
		after := books{}
		for account, it := range before {
			after[account] = it
		}
		for place, account := range seen.Accounts {
			after[account] = changed[place]
		}
		return true, after
	},
}

func fail(format string, values ...any) {
	fmt.Fprintf(os.Stderr, format+"\n", values...)
	os.Exit(1)
}

// groups leads from each account towards the one that stands for all those it is connected with.
type groups map[string]string

func (all groups) root(account string) string {
	if next, found := all[account]; found && next != account {
		all[account] = all.root(next)
		return all[account]
	}
	return account
}

func main() {
	operations, connected := []operation{}, groups{}
	for lines := json.NewDecoder(os.Stdin); lines.More(); {
		var seen operation
		if err := lines.Decode(&seen); err != nil {
			fail("operation %d: %v", len(operations)+1, err)
		}
		if len(seen.Accounts) == 0 || (seen.Amount != nil && len(seen.Accounts) > 2) {
			fail("operation %d: it cannot have %d accounts", len(operations)+1, len(seen.Accounts))
		}
		for _, account := range seen.Accounts {
			connected[connected.root(account)] = connected.root(seen.Accounts[0])
		}
		operations = append(operations, seen)
	}
	histories := map[string][]porcupine.Operation{}
	for _, seen := range operations {
		group := connected.root(seen.Accounts[0])
		histories[group] = append(histories[group], porcupine.Operation{Input: seen, Call: seen.Call, Return: seen.Return})
	}
	for account, history := range histories {
		switch porcupine.CheckOperationsTimeout(model, history, time.Minute) {
		case porcupine.Illegal:
			fail("the history around %q is not strictly serializable", account)
		case porcupine.Unknown:
			fail("the history around %q took too long to check", account)
		}
	}
	fmt.Printf("strictly serializable: %d operations on %d accounts\n", len(operations), len(connected))
}
