// Pack and Unpack: small codes as a stream of bits along one axis, lowest bit first.
//
// Several codes may form a group, as the digits of one number. Groups and storage words are both fields of the same
// stream, so each direction reads one kind of field and cuts the stream into the other.
#include <bit>

#include "plugins/frameworks/onnx/table.h"

namespace sol::onnx {
namespace {

// TensorProto's numbers for the two types of words.
constexpr int64_t kUint8 = 2;
constexpr int64_t kUint32 = 12;

struct Grouping {
  explicit Grouping(Call& c) {
    require(c.has("bits") != c.has("radix") && c.has("radix") == c.has("group_size"),
            "it needs either bits, or radix and group_size");
    const int64_t given = c.integer("bits", 1);
    require(given >= 1 && given <= 8, "its bits are not from 1 to 8");
    radix = c.integer("radix", int64_t{1} << given);
    digits = c.integer("group_size", 1);
    require(radix >= 2 && radix <= 256 && digits >= 1, "its radix is not from 2 to 256, or its groups are empty");
    int64_t values = 1;
    for (int64_t i = 0; i < digits; ++i)
      require(!__builtin_mul_overflow(values, radix, &values), "its groups do not fit 63 bits");
    bits = static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(values - 1)));
  }

  Size wordsFor(const Size& codes, int64_t wordBits) const { return ceilDiv(ceilDiv(codes, digits) * bits, wordBits); }

  int64_t radix = 0;
  int64_t digits = 0;
  int64_t bits = 0;  // Of a group.
};

// Reads the last axis as fields of `from` bits, and cuts it into `count` fields of `to` bits. Zeros follow its end.
Value recut(Value fields, int64_t from, int64_t to, const Size& count) {
  ir::Graph& graph = *fields.graph;
  const int axis = fields.rank() - 1;
  const Value bit = ramp(graph, to, 1, 2);
  const Value place = ramp(graph, count, 0, 2) * extent(graph, to) + bit;
  const Value field = place / extent(graph, from);
  const Value shifted = binary(Op::ShiftRight, lookUp(fields, axis, field), place - field * extent(graph, from));
  const Value bits = select(less(field, extent(graph, fields.shape()[axis])), binary(Op::And, shifted, 1), 0);
  return take(reduce(Op::ReduceSum, binary(Op::ShiftLeft, bits, bit), {axis + 1}), axis + 1, 0);
}

Value pack(Call& c) {
  const Grouping grouping(c);
  const int64_t type = c.integer("output_type", kUint8);
  require(c.raw(0).dtype() == DType::U8 && c.raw(0).rank() > 0 && (type == kUint8 || type == kUint32),
          "it packs a tensor of uint8 into one of uint8 or uint32");
  const int axis = c.axis("axis", c[0].rank(), -1);
  const int last = c[0].rank() - 1;
  const Size count = c[0].shape()[axis];
  const Size groups = ceilDiv(count, grouping.digits);
  Value codes = cast(transpose(c[0], axis, last), DType::I64);
  codes = padAxis(codes, last, 0, groups * grouping.digits, number(codes, 0));
  Shape shape = between(codes.shape(), 0, last);
  shape.insert(shape.end(), {groups, grouping.digits});
  codes = reshape(codes, shape);
  Value sums = take(codes, last + 1, grouping.digits - 1);
  for (int64_t digit = grouping.digits - 2; digit >= 0; --digit)
    sums = sums * extent(c.graph, grouping.radix) + take(codes, last + 1, digit);
  const int64_t wordBits = type == kUint8 ? 8 : 32;
  const Value words = recut(sums, grouping.bits, wordBits, grouping.wordsFor(count, wordBits));
  return transpose(cast(words, type == kUint8 ? DType::U8 : DType::U32), axis, last);
}

Value unpack(Call& c) {
  const Grouping grouping(c);
  const Value words = c.raw(0);
  require((words.dtype() == DType::U8 || words.dtype() == DType::U32) && words.rank() > 0,
          "it unpacks a tensor of uint8 or uint32");
  const int axis = c.axis("axis", words.rank(), -1);
  const int last = words.rank() - 1;
  const Size count = usable(c, {c.sizeIn(1)})[0];
  const int64_t wordBits = words.dtype() == DType::U8 ? 8 : 32;
  const Size needed = grouping.wordsFor(count, wordBits);
  require(!c.sizes.less(words.shape()[axis], needed) && !c.sizes.less(needed, words.shape()[axis]),
          "its number of words does not fit its count");
  Value rest =
      recut(cast(transpose(words, axis, last), DType::I64), wordBits, grouping.bits, ceilDiv(count, grouping.digits));
  std::vector<Value> digits;
  while (std::ssize(digits) < grouping.digits) {
    digits.push_back(cast(binary(Op::Rem, rest, extent(c.graph, grouping.radix)), DType::U8));
    rest = rest / extent(c.graph, grouping.radix);
  }
  return transpose(slice(interleave(digits, last), last, 0, count), axis, last);
}

}  // namespace

void addPacking(Operators& table) {
  table.define("Pack", pack);
  table.define("Unpack", unpack, {.needs = {1}});
}

}  // namespace sol::onnx
