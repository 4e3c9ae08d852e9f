#include "ir/wire/options.h"

#include "sdk/determinism.h"
#include "sdk/wire.h"

namespace sol::ir {

namespace {

DType floatNamed(std::string_view name) {
  for (const DType dtype : {DType::F32, DType::F16, DType::BF16}) {
    if (longNameOf(dtype) == name) return dtype;
  }
  fail(SOL_INVALID, "precision: \"{:.64}\" is not float32, float16 or bfloat16", name);
}

Op arithmeticNamed(std::string_view name) {
  const std::optional<Op> op = opNamed(name);
  const Family family = op ? infoOf(*op).family : Family::Leaf;
  const bool movesElements = family == Family::View || family == Family::Assembly || family == Family::Result;
  if (!op || family == Family::Leaf || family == Family::Control || movesElements) {
    fail(SOL_INVALID, "precision: \"{:.64}\" is not an operator that does arithmetic", name);
  }
  return *op;
}

}  // namespace

DeviceTraits readTraits(wire::Description::Reader description, wire::Device::Reader device) {
  DeviceTraits traits{{}, description.getFeatureMajor(), static_cast<int>(description.getFusionLimit())};
  traits.channelBlock = static_cast<int>(description.getFeatureBlock());
  traits.textureWidth = device.getTextureWidth();
  traits.textureHeight = device.getTextureHeight();
  traits.pairsBFloat = description.getPairsBFloat();
  traits.mostOutputs = std::max(static_cast<int>(description.getMostOutputs()), 1);
  traits.writesInPlace = description.getWritesInPlace();
  traits.rowsOfGroup = static_cast<int>(description.getRowsOfGroup());
  traits.boundsAttention = description.getBoundsAttention();
  traits.simt = description.getSimt();
  traits.chains = description.getChains();
  for (const auto name : description.getComposites()) {
    // No operator has more than three results.
    const auto op = opNamed(viewOf(name));
    if (op && (infoOf(*op).inferTuple == nullptr || traits.mostOutputs >= 3)) traits.composites.insert(*op);
  }
  return traits;
}

LoweringOptions readOptions(wire::CompileOptions::Reader in) {
  const auto frozen = vectorOf<int>(in.getFrozen());
  LoweringOptions options{.frozen = {frozen.begin(), frozen.end()},
                          .layouts = in.getKeepLayouts() ? Layouts::RowMajor : Layouts::Chosen,
                          .textures = (in.getDeterminism() & kConvNoTextureMemory) == 0};
  if (!in.hasPrecision()) return options;
  const auto precision = in.getPrecision();
  const std::string_view dtype = viewOf(precision.getDtype());
  options.precision.weightBits = dtype == "int8" ? 8 : dtype == "int4" ? 4 : 0;
  if (options.precision.weightBits == 0) options.precision.dtype = floatNamed(dtype);
  if (precision.getPurpose() > wire::Precision::Purpose::IMPORT) fail(SOL_INVALID, "precision: the purpose is unknown");
  options.precision.purpose = static_cast<Purpose>(precision.getPurpose());
  for (const auto name : precision.getAlways()) options.precision.always.insert(arithmeticNamed(viewOf(name)));
  for (const auto name : precision.getFollow()) options.precision.follow.insert(arithmeticNamed(viewOf(name)));
  for (const auto entry : precision.getAccumulators()) {
    options.precision.accumulators[arithmeticNamed(viewOf(entry.getOperator()))] = floatNamed(viewOf(entry.getDtype()));
  }
  return options;
}

}  // namespace sol::ir
