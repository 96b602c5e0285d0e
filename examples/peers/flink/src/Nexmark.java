import java.nio.file.*;
import java.util.*;
import org.apache.flink.runtime.minicluster.MiniCluster;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.table.api.*;
import org.apache.flink.table.api.bridge.java.StreamTableEnvironment;
import org.apache.flink.table.data.*;
import org.apache.flink.table.functions.ScalarFunction;
import org.apache.flink.table.runtime.typeutils.InternalTypeInfo;

/**
 * Nexmark in Flink SQL. Arguments: the file of statements, the events as `bench nexmark-events` prints
 * them, and the queries to run, or none for all.
 *
 * <p>The events are rows in memory before any query starts, and one source task gives them in order.
 * All queries share a JVM, which q0 warms up. The time runs from the first event to the job's end, so
 * it leaves out planning and deployment. Mini-batches are on, with which Flink skips most updates.
 * Those that it does send come with a retraction of the row before.
 */
public final class Nexmark {
    static final String EVENT = "ROW<kind INT, ts TIMESTAMP(3), t BIGINT, s1 STRING, s2 STRING, s3 STRING,"
            + " n1 BIGINT, n2 BIGINT, n3 BIGINT, n4 BIGINT, n5 BIGINT, n6 BIGINT>";
    static RowData[] events;
    static volatile long firstNs;

    public static final class Letters extends ScalarFunction {
        public long eval(String text) { return text.chars().filter(letter -> letter == 'c').count(); }
    }

    static RowData parse(String line) {
        String[] fields = line.split("\t");
        var row = new GenericRowData(12);
        row.setField(0, List.of("person", "auction", "bid").indexOf(fields[0]));
        row.setField(1, TimestampData.fromEpochMillis(Long.parseLong(fields[1])));
        for (int i = 1; i < fields.length; i++) {
            row.setField(i + 1, i >= 2 && i <= 4 ? StringData.fromBytes(fields[i].getBytes()) : (Object) Long.valueOf(fields[i]));
        }
        return row;
    }

    /** Returns events a second. */
    static long run(MiniCluster cluster, List<String> views, String name, String query) throws Exception {
        var env = new StreamExecutionEnvironment(Common.config("restart-strategy.type=none", "table.local-time-zone=UTC",
                "table.exec.mini-batch.enabled=true", "table.exec.mini-batch.allow-latency=1s", "table.exec.mini-batch.size=50000"));
        var tables = StreamTableEnvironment.create(env);
        var type = org.apache.flink.table.types.logical.utils.LogicalTypeParser.parse(EVENT, Nexmark.class.getClassLoader());
        var rows = env.fromSequence(0, events.length - 1).setParallelism(1).map(i -> {
            if (i == 0) firstNs = System.nanoTime();
            return events[i.intValue()];
        }, InternalTypeInfo.<RowData>of(type)).setParallelism(1);
        var schema = Schema.newBuilder().columnByExpression("pt", "PROCTIME()").watermark("ts", "ts - INTERVAL '0.001' SECOND");
        tables.createTemporaryView("events", rows, schema.build());
        tables.createTemporarySystemFunction("letters", Letters.class);
        views.forEach(tables::executeSql);
        var files = Common.WORK.resolve("files");
        var sink = !name.equals("q10") ? TableDescriptor.forConnector("bench")
                : TableDescriptor.forConnector("filesystem").option("path", files.toUri().toString()).format("csv").partitionedBy("dt", "hm");
        tables.createStatementSet().addInsert(sink.build(), tables.sqlQuery(query)).attachAsDataStream();
        Tables.standing.set(0);
        Tables.checksum.set(0);
        System.gc();
        cluster.requestJobResult(Common.submit(cluster, env)).get().toJobExecutionResult(Nexmark.class.getClassLoader());
        long speed = events.length * 1_000_000_000L / (System.nanoTime() - firstNs);
        if (name.equals("q10")) {
            try (var all = Files.walk(files)) {
                for (Path file : all.filter(Files::isRegularFile).toList()) {
                    try (var lines = Files.lines(file)) { Tables.standing.addAndGet(lines.count()); }
                }
            }
        }
        return speed;
    }

    public static void main(String[] args) throws Exception {
        var views = new ArrayList<String>();
        var queries = new LinkedHashMap<String, String>();
        for (String statement : Files.readString(Path.of(args[0])).strip().split(";\\s*")) {
            String[] named = statement.split("\\s+", 3);
            if (named[1].matches("q\\d+")) queries.put(named[1], named[2]); else views.add(statement);
        }
        try (var lines = Files.lines(Path.of(args[1]))) { events = lines.map(Nexmark::parse).toArray(RowData[]::new); }
        try (MiniCluster cluster = Common.embedded()) {
            run(cluster, views, "q0", queries.get("q0"));
            for (String name : args.length > 2 ? List.of(args).subList(2, args.length) : queries.keySet()) {
                Common.report("nexmark", "query", name, "records_per_s", run(cluster, views, name, queries.get(name)),
                        "standing", Tables.standing.get(), "checksum", Long.toUnsignedString(Tables.checksum.get()));
            }
        }
    }
}
