// Check-bank says whether a history of the bank's clients is linearizable, by Porcupine.
//
// It reads one operation a line from standard input, as JSON. One without an amount is a read.
package main

import (
	"encoding/json"
	"fmt"
	"os"
	"time"

	"github.com/anishathalye/porcupine"
)

type book struct {
	N, Balance int64
}

type operation struct {
	Account      string
	Call, Return int64
	Amount       *int64
	Accepted     bool
	book
}

var model = porcupine.Model{
	Init: func() any { return book{} },
	Step: func(state, input, _ any) (bool, any) {
		after, seen := state.(book), input.(operation)
		accepted := seen.Amount != nil && after.Balance+*seen.Amount >= 0
		if seen.Amount != nil {
			after.N++
		}
		if accepted {
			after.Balance += *seen.Amount
		}
		return seen.book == after && seen.Accepted == accepted, after
	},
}

func fail(format string, values ...any) {
	fmt.Fprintf(os.Stderr, format+"\n", values...)
	os.Exit(1)
}

func main() {
	accounts, count := map[string][]porcupine.Operation{}, 0
	for lines := json.NewDecoder(os.Stdin); lines.More(); count++ {
		var seen operation
		if err := lines.Decode(&seen); err != nil {
			fail("operation %d: %v", count+1, err)
		}
		timed := porcupine.Operation{Input: seen, Call: seen.Call, Return: seen.Return}
		accounts[seen.Account] = append(accounts[seen.Account], timed)
	}
	for account, history := range accounts {
		switch porcupine.CheckOperationsTimeout(model, history, time.Minute) {
		case porcupine.Illegal:
			fail("the history of %q is not linearizable", account)
		case porcupine.Unknown:
			fail("the history of %q took too long to check", account)
		}
	}
	fmt.Printf("linearizable: %d operations on %d accounts\n", count, len(accounts))
}
