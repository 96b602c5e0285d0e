import java.util.*;
import java.util.concurrent.atomic.AtomicLong;
import java.util.stream.IntStream;
import org.apache.flink.api.connector.sink2.*;
import org.apache.flink.configuration.ConfigOption;
import org.apache.flink.table.connector.ChangelogMode;
import org.apache.flink.table.connector.sink.*;
import org.apache.flink.table.connector.source.*;
import org.apache.flink.table.connector.source.lookup.LookupFunctionProvider;
import org.apache.flink.table.data.*;
import org.apache.flink.table.factories.*;
import org.apache.flink.table.functions.LookupFunction;
import org.apache.flink.table.types.logical.*;
import org.apache.flink.types.RowKind;

/** The connector `bench` for Nexmark: as a sink it sums up the answer, and as a source it is the side input. */
public final class Tables implements DynamicTableSinkFactory, DynamicTableSourceFactory {
    /** How many rows stand, and the sum of a hash of each one's numbers and lengths of text. */
    static final AtomicLong standing = new AtomicLong(), checksum = new AtomicLong();

    record Totals(RowType type) implements Sink<RowData>, DynamicTableSink {
        @Override public SinkWriter<RowData> createWriter(WriterInitContext init) {
            var columns = type.getChildren().stream().map(LogicalType::getTypeRoot).toArray(LogicalTypeRoot[]::new);
            return new SinkWriter<>() {
                long rows, sum;

                @Override public void write(RowData row, SinkWriter.Context context) {
                    long total = 0;
                    for (int i = 0; i < columns.length; i++) {
                        total += switch (columns[i]) {
                            case BIGINT -> row.getLong(i);
                            case INTEGER -> row.getInt(i);
                            case TIMESTAMP_WITHOUT_TIME_ZONE -> row.getTimestamp(i, 3).getMillisecond();
                            default -> length(row.getString(i));
                        };
                    }
                    long sign = row.getRowKind() == RowKind.INSERT || row.getRowKind() == RowKind.UPDATE_AFTER ? 1 : -1;
                    rows += sign;
                    sum += sign * Common.splitmix64(total);
                }

                @Override public void flush(boolean endOfInput) {}

                @Override public void close() {
                    standing.addAndGet(rows);
                    checksum.addAndGet(sum);
                }
            };
        }

        /** In whichever form it has, so that it is not converted. All text here is ASCII. */
        static int length(StringData text) {
            var lazy = (org.apache.flink.table.data.binary.BinaryStringData) text;
            return lazy.getJavaObject() != null ? lazy.getJavaObject().length() : lazy.getSizeInBytes();
        }

        @Override public ChangelogMode getChangelogMode(ChangelogMode requested) { return ChangelogMode.all(); }
        @Override public SinkRuntimeProvider getSinkRuntimeProvider(DynamicTableSink.Context context) { return SinkV2Provider.of(this); }
        @Override public DynamicTableSink copy() { return this; }
        @Override public String asSummaryString() { return "totals"; }
    }

    public static final class SideInput extends LookupFunction implements LookupTableSource {
        static final Map<Long, List<RowData>> ROWS = new HashMap<>();

        static {
            IntStream.range(0, 10_000).forEach(key ->
                    ROWS.put((long) key, List.of(GenericRowData.of((long) key, StringData.fromString("" + key)))));
        }

        @Override public Collection<RowData> lookup(RowData key) { return ROWS.getOrDefault(key.getLong(0), List.of()); }
        @Override public LookupRuntimeProvider getLookupRuntimeProvider(LookupContext context) { return LookupFunctionProvider.of(this); }
        @Override public DynamicTableSource copy() { return this; }
        @Override public String asSummaryString() { return "side input"; }
    }

    @Override public DynamicTableSink createDynamicTableSink(DynamicTableFactory.Context context) {
        return new Totals((RowType) context.getPhysicalRowDataType().getLogicalType());
    }

    @Override public DynamicTableSource createDynamicTableSource(DynamicTableFactory.Context context) { return new SideInput(); }
    @Override public String factoryIdentifier() { return "bench"; }
    @Override public Set<ConfigOption<?>> requiredOptions() { return Set.of(); }
    @Override public Set<ConfigOption<?>> optionalOptions() { return Set.of(); }
}
