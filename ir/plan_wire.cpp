#include "ir/plan_wire.h"

#include "ir/size_table.h"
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
  if (!op || family == Family::Leaf || family == Family::View || family == Family::Assembly ||
      family == Family::Control) {
    fail(SOL_INVALID, "precision: \"{:.64}\" is not an operator that does arithmetic", name);
  }
  return *op;
}

void writeStage(wire::Stage::Builder out, const Stage& stage, SizeTable& sizes) {
  out.setFirstStep(stage.firstStep);
  out.setArenaBytes(sizes.row(stage.arenaBytes));
  fillList(out.initInputs(stage.inputs.size()), stage.inputs);
  fillList(out.initOutputs(stage.outputs.size()), stage.outputs);
  auto seeds = out.initSeeds(stage.seeds.size());
  for (unsigned i = 0; i < seeds.size(); ++i) {
    seeds[i].setOutput(stage.seeds[i].output);
    seeds[i].setCotangent(stage.seeds[i].cotangent);
    seeds[i].setPresence(stage.seeds[i].presence);
  }
  auto gradients = out.initGradients(stage.gradients.size());
  for (unsigned i = 0; i < gradients.size(); ++i) {
    const Gradient& gradient = stage.gradients[i];
    gradients[i].setOf(gradient.of);
    gradients[i].setBuffer(gradient.buffer);
    fillList(gradients[i].initSources(gradient.sources.size()), gradient.sources);
  }
}

}  // namespace

DeviceTraits readTraits(wire::Description::Reader description, wire::Device::Reader device) {
  DeviceTraits traits{{}, description.getFeatureMajor(), static_cast<int>(description.getFusionLimit())};
  traits.featureBlock = static_cast<int>(description.getFeatureBlock());
  traits.imageWidth = device.getImageWidth();
  traits.imageHeight = device.getImageHeight();
  traits.pairsBFloat = description.getPairsBFloat();
  for (const auto name : description.getComposites()) {
    if (const auto op = opNamed(viewOf(name))) traits.composites.insert(*op);
  }
  return traits;
}

LoweringOptions readOptions(wire::CompileOptions::Reader in) {
  const auto frozen = vectorOf<int>(in.getFrozen());
  LoweringOptions options{.frozen = {frozen.begin(), frozen.end()},
                          .layouts = in.getKeepLayouts() ? Layouts::RowMajor : Layouts::Chosen,
                          .images = (in.getDeterminism() & kConvNoTextureMemory) == 0};
  if (!in.hasPrecision()) return options;
  const auto precision = in.getPrecision();
  options.precision.dtype = floatNamed(viewOf(precision.getDtype()));
  for (const auto name : precision.getAlways()) options.precision.always.insert(arithmeticNamed(viewOf(name)));
  for (const auto name : precision.getFollow()) options.precision.follow.insert(arithmeticNamed(viewOf(name)));
  for (const auto entry : precision.getAccumulators()) {
    options.precision.accumulators[arithmeticNamed(viewOf(entry.getOperator()))] = floatNamed(viewOf(entry.getDtype()));
  }
  return options;
}

void writePlan(wire::Plan::Builder out, const Plan& plan) {
  SizeTable sizes;
  out.setInputs(plan.inputs);
  out.setOutputs(plan.outputs);
  out.setPreparation(plan.preparation);
  out.setArenaBytes(sizes.row(plan.arenaBytes));
  fillList(out.initAssumptions(plan.assumptions.size()), sizes.rows(plan.assumptions));

  auto buffers = out.initBuffers(plan.buffers.size());
  for (unsigned i = 0; i < plan.buffers.size(); ++i) {
    const Buffer& buffer = plan.buffers[i];
    buffers[i].setDtype(static_cast<wire::DType>(buffer.type.dtype));
    fillList(buffers[i].initShape(buffer.type.shape.size()), sizes.rows(buffer.type.shape));
    fillList(buffers[i].initOrder(buffer.order.size()), buffer.order);
    buffers[i].setParameter(buffer.parameter);
    buffers[i].setOffset(sizes.row(buffer.offset));
    buffers[i].setImage(buffer.image);
  }
  auto images = out.initImages(plan.images.size());
  for (unsigned i = 0; i < plan.images.size(); ++i) {
    images[i].setDtype(static_cast<wire::DType>(plan.images[i].dtype));
    images[i].setWidth(sizes.row(plan.images[i].width));
    images[i].setHeight(sizes.row(plan.images[i].height));
  }

  auto steps = out.initSteps(plan.steps.size());
  for (unsigned i = 0; i < plan.steps.size(); ++i) {
    if (const auto* launch = std::get_if<Launch>(&plan.steps[i])) {
      auto entry = steps[i].initLaunch();
      entry.setKernel(launch->kernel);
      entry.setOperations(sizes.row(launch->operations));
      fillList(entry.initSampled(launch->sampled.size()), launch->sampled);
      fillList(entry.initBuffers(launch->buffers.size()), launch->buffers);
      fillList(entry.initSizes(launch->sizes.size()), sizes.rows(launch->sizes));
    } else if (const auto* repeat = std::get_if<Repeat>(&plan.steps[i])) {
      auto entry = steps[i].initRepeat();
      entry.setSteps(repeat->steps);
      entry.setInitial(repeat->initial);
      entry.setSequence(repeat->sequence);
      entry.setResult(repeat->result);
      entry.setState(repeat->state);
      entry.setItem(repeat->item);
      entry.setNext(repeat->next);
    } else {
      steps[i].setCheck(std::get<Check>(plan.steps[i]).buffer);
    }
  }
  auto stages = out.initBackward(plan.backward.size());
  for (unsigned i = 0; i < stages.size(); ++i) writeStage(stages[i], plan.backward[i], sizes);
  sizes.write(out.initSizes(sizes.size()));
}

}  // namespace sol::ir
