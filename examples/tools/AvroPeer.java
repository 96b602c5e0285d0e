import java.io.ByteArrayOutputStream;
import java.util.HexFormat;
import org.apache.avro.Schema;
import org.apache.avro.generic.GenericDatumReader;
import org.apache.avro.generic.GenericDatumWriter;
import org.apache.avro.io.DecoderFactory;
import org.apache.avro.io.EncoderFactory;

/**
 * Apache's Avro library, for tests. `write SCHEMA JSON` prints the value's bytes in hex, and
 * `read SCHEMA HEX` prints it in Avro's JSON. Any number of those may follow each other.
 */
public final class AvroPeer {
    private AvroPeer() {}

    public static void main(String[] arguments) throws Exception {
        for (int at = 0; at < arguments.length; at += 3) {
            var schema = new Schema.Parser().parse(arguments[at + 1]);
            var writes = arguments[at].equals("write");
            var decoder = writes
                ? DecoderFactory.get().jsonDecoder(schema, arguments[at + 2])
                : DecoderFactory.get().binaryDecoder(HexFormat.of().parseHex(arguments[at + 2]), null);
            var bytes = new ByteArrayOutputStream();
            var encoder = writes
                ? EncoderFactory.get().binaryEncoder(bytes, null)
                : EncoderFactory.get().jsonEncoder(schema, bytes);
            new GenericDatumWriter<>(schema).write(new GenericDatumReader<>(schema).read(null, decoder), encoder);
            encoder.flush();
            System.out.write(writes ? HexFormat.of().formatHex(bytes.toByteArray()).getBytes() : bytes.toByteArray());
            System.out.println();
        }
    }
}
