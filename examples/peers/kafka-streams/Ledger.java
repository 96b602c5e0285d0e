import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.util.Properties;
import java.util.function.BiConsumer;
import org.apache.kafka.common.serialization.Serde;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.Produced;
import org.apache.kafka.streams.kstream.Repartitioned;
import org.apache.kafka.streams.processor.api.FixedKeyProcessor;
import org.apache.kafka.streams.processor.api.FixedKeyProcessorContext;
import org.apache.kafka.streams.processor.api.FixedKeyRecord;
import org.apache.kafka.streams.state.KeyValueStore;
import org.apache.kafka.streams.state.Stores;

/** The ledger in Kafka Streams. Arguments: the broker, the input, the output, a folder for state. */
public final class Ledger {
    /** A payment, and then its posting. */
    public static final class Row {
        public long id, amount, account_n, balance, branch_n, branch_total;
        public String account, branch;
        public boolean accepted;
    }

    private static final ObjectMapper JSON = new ObjectMapper();

    private static final Serde<Row> ROWS = Serdes.serdeFrom((topic, row) -> {
        try {
            return JSON.writeValueAsBytes(row);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }, (topic, bytes) -> {
        try {
            return JSON.readValue(bytes, Row.class);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    });

    /** A book is its number of steps, and its total. */
    private static final Serde<long[]> BOOKS = Serdes.serdeFrom(
        (topic, book) -> book == null ? null : ByteBuffer.allocate(16).putLong(book[0]).putLong(book[1]).array(),
        (topic, bytes) -> bytes == null ? null : new long[] {ByteBuffer.wrap(bytes).getLong(0), ByteBuffer.wrap(bytes).getLong(8)});

    private static FixedKeyProcessor<String, Row, Row> step(String store, BiConsumer<Row, long[]> post) {
        return new FixedKeyProcessor<>() {
            private FixedKeyProcessorContext<String, Row> context;
            private KeyValueStore<String, long[]> books;

            @Override
            public void init(FixedKeyProcessorContext<String, Row> context) {
                this.context = context;
                books = context.getStateStore(store);
            }

            @Override
            public void process(FixedKeyRecord<String, Row> record) {
                long[] book = books.get(record.key());
                book = book == null ? new long[2] : book;
                book[0]++;
                post.accept(record.value(), book);
                books.put(record.key(), book);
                context.forward(record);
            }
        };
    }

    public static void main(String[] arguments) {
        StreamsBuilder builder = new StreamsBuilder();
        for (String store : new String[] {"accounts", "branches"}) {
            builder.addStateStore(Stores.keyValueStoreBuilder(Stores.inMemoryKeyValueStore(store), Serdes.String(), BOOKS).withCachingEnabled());
        }
        // The input is keyed by account already, which spares one trip through the broker.
        builder.stream(arguments[1], Consumed.with(Serdes.String(), ROWS))
            .processValues(() -> step("accounts", (row, book) -> {
                row.accepted = book[1] + row.amount >= 0;
                book[1] += row.accepted ? row.amount : 0;
                row.account_n = book[0];
                row.balance = book[1];
            }), "accounts")
            .selectKey((account, row) -> row.branch)
            .repartition(Repartitioned.with(Serdes.String(), ROWS))
            .processValues(() -> step("branches", (row, book) -> {
                book[1] += row.accepted ? row.amount : 0;
                row.branch_n = book[0];
                row.branch_total = book[1];
            }), "branches")
            .to(arguments[2], Produced.with(Serdes.String(), ROWS));

        Properties settings = new Properties();
        settings.put("bootstrap.servers", arguments[0]);
        settings.put("application.id", arguments[2]);
        settings.put("state.dir", arguments[3]);
        settings.put("processing.guarantee", "exactly_once_v2");
        settings.put("num.standby.replicas", "1");
        settings.put("consumer.session.timeout.ms", "1000");
        settings.put("consumer.heartbeat.interval.ms", "100");
        settings.put("producer.transaction.timeout.ms", System.getProperty("transaction.timeout.ms"));
        settings.put("producer.batch.size", "262144");
        new KafkaStreams(builder.build(), settings).start();
    }
}
