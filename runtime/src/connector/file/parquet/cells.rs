//! One value of a column.

use arrow_array::Array;
use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_schema::{DataType, TimeUnit};

use crate::connector::datum::{Clock, DAY, Datum, MILLISECOND, decimal};

/// A time or a date is read into an integer as milliseconds, whatever its unit.
fn time<'a>(clock: Clock, nanos: i128) -> Datum<'a> {
    Datum::Time(clock, nanos, nanos.div_euclid(MILLISECOND) as i64)
}

fn nanos(count: i64, unit: TimeUnit) -> i128 {
    let powers = match unit {
        TimeUnit::Second => 9,
        TimeUnit::Millisecond => 6,
        TimeUnit::Microsecond => 3,
        TimeUnit::Nanosecond => 0,
    };
    i128::from(count) * 10i128.pow(powers)
}

/// The fields of `row` in these columns.
pub(super) fn fields<'a>(
    columns: impl Iterator<Item = (&'a str, &'a dyn Array)>,
    row: usize,
) -> Result<Vec<(Datum<'a>, Datum<'a>)>, String> {
    let field = |(name, column)| {
        Ok((Datum::text(name), cell(column, row).map_err(|cause| format!("`{name}`: {cause}"))?))
    };
    columns.map(field).collect()
}

fn cell(column: &dyn Array, row: usize) -> Result<Datum<'_>, String> {
    macro_rules! at {
        ($type:ty) => {
            column.as_primitive::<$type>().value(row)
        };
    }
    let of_day = |count: i64, unit| Datum::Time(Clock::OfDay, nanos(count, unit), count);
    let between = |offsets: &[i32]| offsets[row] as usize..offsets[row + 1] as usize;
    Ok(match *column.data_type() {
        DataType::Null => Datum::Null,
        _ if column.is_null(row) => Datum::Null,
        DataType::Boolean => Datum::Bool(column.as_boolean().value(row)),
        DataType::Int8 => Datum::Integer(at!(Int8Type).into()),
        DataType::Int16 => Datum::Integer(at!(Int16Type).into()),
        DataType::Int32 => Datum::Integer(at!(Int32Type).into()),
        DataType::Int64 => Datum::Integer(at!(Int64Type).into()),
        DataType::UInt8 => Datum::Integer(at!(UInt8Type).into()),
        DataType::UInt16 => Datum::Integer(at!(UInt16Type).into()),
        DataType::UInt32 => Datum::Integer(at!(UInt32Type).into()),
        DataType::UInt64 => Datum::Integer(at!(UInt64Type).into()),
        DataType::Float16 => Datum::Single(at!(Float16Type).to_f32()),
        DataType::Float32 => Datum::Single(at!(Float32Type)),
        DataType::Float64 => Datum::Double(at!(Float64Type)),
        DataType::Decimal128(_, scale @ 0..) => decimal(at!(Decimal128Type), scale as usize),
        DataType::Decimal256(_, scale @ 0..) => decimal(at!(Decimal256Type), scale as usize),
        DataType::Utf8 => Datum::text(column.as_string::<i32>().value(row)),
        DataType::Binary => Datum::Bytes(column.as_binary::<i32>().value(row).into()),
        DataType::FixedSizeBinary(_) => {
            Datum::Bytes(column.as_fixed_size_binary().value(row).into())
        }
        DataType::Date32 => time(Clock::Date, i128::from(at!(Date32Type)) * DAY),
        DataType::Timestamp(unit, ref zone) => {
            let count = match unit {
                TimeUnit::Second => at!(TimestampSecondType),
                TimeUnit::Millisecond => at!(TimestampMillisecondType),
                TimeUnit::Microsecond => at!(TimestampMicrosecondType),
                TimeUnit::Nanosecond => at!(TimestampNanosecondType),
            };
            time(if zone.is_some() { Clock::Utc } else { Clock::Local }, nanos(count, unit))
        }
        DataType::Time32(unit @ TimeUnit::Millisecond) => {
            of_day(at!(Time32MillisecondType).into(), unit)
        }
        DataType::Time64(unit @ TimeUnit::Microsecond) => of_day(at!(Time64MicrosecondType), unit),
        DataType::Time64(unit @ TimeUnit::Nanosecond) => of_day(at!(Time64NanosecondType), unit),
        DataType::List(_) => {
            let list = column.as_list::<i32>();
            let items = between(list.value_offsets()).map(|item| cell(list.values(), item));
            Datum::List(items.collect::<Result<_, _>>()?)
        }
        DataType::Map(..) => {
            let map = column.as_map();
            let entry = |entry| Ok((cell(map.keys(), entry)?, cell(map.values(), entry)?));
            Datum::Map(between(map.value_offsets()).map(entry).collect::<Result<_, String>>()?)
        }
        DataType::Struct(ref names) => {
            let columns = column.as_struct().columns().iter().map(|it| &**it);
            Datum::Map(fields(names.iter().map(|it| &**it.name()).zip(columns), row)?)
        }
        ref other => {
            return Err(format!(
                "its type, {other}, is not supported; cast it, or leave the field out"
            ));
        }
    })
}
