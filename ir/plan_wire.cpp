#include "ir/plan_wire.h"

#include "ir/size_table.h"
#include "sdk/wire.h"

namespace sol::ir {

namespace {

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

DeviceTraits readTraits(wire::Description::Reader description) {
  DeviceTraits traits{{}, description.getFeatureMajor(), static_cast<int>(description.getFusionLimit())};
  for (const auto name : description.getComposites()) {
    if (const auto op = opNamed(viewOf(name))) traits.composites.insert(*op);
  }
  return traits;
}

void writePlan(wire::Plan::Builder out, const Plan& plan) {
  SizeTable sizes;
  out.setInputs(plan.inputs);
  out.setOutputs(plan.outputs);
  out.setArenaBytes(sizes.row(plan.arenaBytes));
  fillList(out.initAssumptions(plan.assumptions.size()), sizes.rows(plan.assumptions));

  auto buffers = out.initBuffers(plan.buffers.size());
  for (unsigned i = 0; i < plan.buffers.size(); ++i) {
    const Buffer& buffer = plan.buffers[i];
    buffers[i].setDtype(static_cast<wire::DType>(buffer.type.dtype));
    fillList(buffers[i].initShape(buffer.type.shape.size()), sizes.rows(buffer.type.shape));
    fillList(buffers[i].initOrder(buffer.order.size()), buffer.order);
    buffers[i].setOffset(sizes.row(buffer.offset));
  }

  auto steps = out.initSteps(plan.steps.size());
  for (unsigned i = 0; i < plan.steps.size(); ++i) {
    if (const auto* launch = std::get_if<Launch>(&plan.steps[i])) {
      auto entry = steps[i].initLaunch();
      entry.setKernel(launch->kernel);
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
