import java.net.URI;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.SplittableRandom;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/**
 * Feeds either ledger, and reads its committed output. Every run checks that each payment comes once,
 * with the step and the balance that a plain loop gives it.
 *
 * <p>throughput: payments that wait in the topic, to one process, timed from the first quarter on.
 * latency: 10,000 a second to one process, after 15 s of warming up. gap: 1,000 a second to three
 * processes, of which one is killed; the figure is the longest that a payment then takes.
 *
 * <p>Standfast has a journal and commits promptly, but as standfast-checkpoints at each checkpoint.
 */
public final class Bench implements AutoCloseable {
    private static final String BROKER = "127.0.0.1:19092";
    private static final AtomicInteger RUNS = new AtomicInteger();

    private final String peer, input, output;
    private final long[] sent, received, steps, balances;
    private final long[][] books = new long[10_000][2];
    private final SplittableRandom random = new SplittableRandom(1);
    private final List<Process> processes = new ArrayList<>();
    // With more requests in flight, the first batch to a new topic can be refused until it expires.
    private final KafkaProducer<String, String> producer = new KafkaProducer<>(
        Map.of("bootstrap.servers", BROKER, "linger.ms", 1, "batch.size", 262144, "max.in.flight.requests.per.connection", 1),
        new StringSerializer(), new StringSerializer());
    private final AtomicInteger posted = new AtomicInteger();
    private int paid;
    private volatile boolean closed;

    private Bench(String peer, int most) throws Exception {
        this.peer = peer;
        input = "in-" + RUNS.incrementAndGet();
        output = "out-" + RUNS.get();
        sent = new long[most];
        received = new long[most];
        steps = new long[most];
        balances = new long[most];
        try (Admin admin = Admin.create(Map.of("bootstrap.servers", BROKER))) {
            admin.createTopics(List.of(new NewTopic(input, 3, (short) 1), new NewTopic(output, 3, (short) 1))).all().get();
        }
        Thread reader = new Thread(this::read);
        reader.setUncaughtExceptionHandler((thread, error) -> {
            error.printStackTrace();
            close();
            System.exit(1);
        });
        reader.start();
    }

    private static long field(String row, String name) {
        int from = row.indexOf(name) + name.length(), to = from + 1;
        while (Character.isDigit(row.charAt(to))) {
            to++;
        }
        return Long.parseLong(row, from, to, 10);
    }

    private void read() {
        Map<String, Object> settings = Map.of("bootstrap.servers", BROKER, "isolation.level", "read_committed",
            "auto.offset.reset", "earliest", "max.poll.records", 10_000);
        try (var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
            consumer.assign(List.of(new TopicPartition(output, 0), new TopicPartition(output, 1), new TopicPartition(output, 2)));
            while (!closed) {
                var messages = consumer.poll(Duration.ofMillis(100));
                long now = System.nanoTime();
                for (var message : messages) {
                    String row = message.value();
                    int id = (int) field(row, "\"id\":");
                    if (received[id] != 0 || field(row, "\"account_n\":") != steps[id] || field(row, "\"balance\":") != balances[id]) {
                        throw new IllegalStateException(peer + " is wrong at " + row);
                    }
                    received[id] = now;
                }
                posted.addAndGet(messages.count());
            }
        }
    }

    /** Sends so many payments, at a rate unless that is 0. */
    private void pay(int count, int perSecond) throws Exception {
        long start = System.nanoTime();
        for (int number = 0; number < count; number++, paid++) {
            while (perSecond > 0 && System.nanoTime() - start < number * 1_000_000_000L / perSecond) {
                Thread.sleep(1);
            }
            int account = random.nextInt(books.length), amount = random.nextInt(-100, 101);
            long[] book = books[account];
            steps[paid] = ++book[0];
            balances[paid] = book[1] += book[1] + amount >= 0 ? amount : 0;
            sent[paid] = System.nanoTime();
            producer.send(new ProducerRecord<>(input, "a" + account,
                "{\"id\":" + paid + ",\"account\":\"a" + account + "\",\"branch\":\"b" + account % 100 + "\",\"amount\":" + amount + "}"));
        }
    }

    private void await(int count) throws Exception {
        for (long start = System.nanoTime(); posted.get() < count; Thread.sleep(2)) {
            if (System.nanoTime() - start > 180e9) {
                throw new IllegalStateException(peer + " is stuck: " + Files.readString(Path.of(output + ".log")));
            }
        }
    }

    private void start(int count) throws Exception {
        for (int node = 1; node <= count; node++) {
            ProcessBuilder builder = peer.startsWith("standfast")
                ? new ProcessBuilder(System.getProperty("ledger"), "--input", "kafka://" + BROKER + "/" + input, "--output", "kafka://" + BROKER + "/" + output)
                : new ProcessBuilder("java", "-Xmx512m", "-XX:+UseSerialGC", "-cp", System.getProperty("java.class.path"),
                    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-Dtransaction.timeout.ms=" + (count > 1 ? 1500 : 10_000),
                    "Ledger", BROKER, input, output, output + "-" + node);
            builder.environment().putAll(Map.of("STANDFAST_CHECKPOINT_STORE", output,
                "STANDFAST_LIMITS_OUTBOX_BYTES", sent.length > 1_000_000 ? "8MiB" : "64MiB"));
            if (peer.equals("standfast")) {
                builder.environment().putAll(Map.of("STANDFAST_OUTPUT_COMMIT", "replicated", "STANDFAST_REPLICATION_JOURNAL", "true"));
            }
            if (count > 1) {
                builder.environment().putAll(Map.of("STANDFAST_CLUSTER_ETCD", "http://127.0.0.1:23790", "STANDFAST_CLUSTER_NAME", output,
                    "STANDFAST_CLUSTER_NODE", "n" + node, "STANDFAST_CLUSTER_MIN_NODES", "3", "STANDFAST_MONITOR_LISTEN", "127.0.0.1:1947" + node));
            }
            processes.add(builder.redirectErrorStream(true).redirectOutput(ProcessBuilder.Redirect.appendTo(Path.of(output + ".log").toFile())).start());
        }
    }

    private long peakMebibytes() throws Exception {
        String status = Files.readString(Path.of("/proc/" + processes.get(0).pid() + "/status"));
        return Long.parseLong(status.replaceAll("(?s).*VmHWM:\\s*(\\d+).*", "$1")) / 1024;
    }

    /** The milliseconds that the payments from this one on took, in order. */
    private double[] delays(int from) throws Exception {
        await(paid);
        double[] all = new double[paid - from];
        Arrays.setAll(all, at -> (received[from + at] - sent[from + at]) / 1e6);
        Arrays.sort(all);
        return all;
    }

    private void print(String bench, String format, Object... values) {
        System.out.printf("{\"bench\":\"kafka-%s\",\"peer\":\"%s\",%s}%n", bench, peer, String.format(format, values));
    }

    private void throughput() throws Exception {
        pay(sent.length, 0);
        producer.flush();
        start(1);
        await(paid / 4);
        long start = System.nanoTime(), before = posted.get();
        await(paid);
        print("throughput", "\"records_per_s\":%.0f,\"peak_mib\":%d", (paid - before) * 1e9 / (System.nanoTime() - start), peakMebibytes());
    }

    private void latency() throws Exception {
        start(1);
        pay(1000, 0);
        await(paid);
        pay(150_000, 10_000);
        int from = paid;
        pay(150_000, 10_000);
        double[] delays = delays(from);
        print("latency", "\"p50_ms\":%.1f,\"p99_ms\":%.1f,\"peak_mib\":%d", delays[delays.length / 2], delays[delays.length * 99 / 100], peakMebibytes());
    }

    private void gap(int victim) throws Exception {
        start(3);
        pay(1000, 0);
        await(paid);
        pay(peer.equals("standfast") ? 4000 : 15_000, 1000);
        await(paid - 1000);
        String page = !peer.equals("standfast") ? "" : new String(URI.create("http://127.0.0.1:19471/page.json").toURL().openStream().readAllBytes());
        boolean hasSink = page.startsWith("\"primary\":\"n" + (victim + 1), page.lastIndexOf("\"primary\":"));
        int from = paid;
        pay(500, 1000);
        processes.get(victim).destroyForcibly();
        pay(3000, 1000);
        double[] delays = delays(from);
        print("gap", "\"killed\":%d,%s\"gap_ms\":%.0f", victim + 1, page.isEmpty() ? "" : "\"had_sink\":" + hasSink + ",", delays[delays.length - 1]);
    }

    @Override
    public void close() {
        closed = true;
        processes.forEach(process -> process.destroyForcibly().onExit().join());
        producer.close();
    }

    public static void main(String[] arguments) throws Exception {
        for (String what : arguments) {
            for (String peer : List.of("kafka-streams", "standfast", "standfast-checkpoints").subList(0, what.equals("throughput") ? 3 : 2)) {
                for (int trial = 0; trial < (what.equals("gap") ? 3 : 1); trial++) {
                    try (Bench bench = new Bench(peer, what.equals("throughput") ? 3_000_000 : 400_000)) {
                        switch (what) {
                            case "throughput" -> bench.throughput();
                            case "latency" -> bench.latency();
                            case "gap" -> bench.gap(trial);
                            default -> throw new IllegalArgumentException("there is no benchmark " + what);
                        }
                    }
                }
            }
        }
    }
}
