#include "daemon/pipeline.h"

#include <spdlog/spdlog.h>

#include "daemon/explanations.h"
#include "daemon/tuner.h"
#include "ir/passes/passes.h"
#include "ir/serialize.h"
#include "ir/text.h"
#include "ir/verifier.h"
#include "sdk/digest.h"
#include "sdk/wire.h"

namespace sol::daemon {
namespace {

constexpr unsigned kMaxThreads = 4096;

struct Counters {
  bool hit = true;
  unsigned kernelsCompiled = 0;
  unsigned kernelHits = 0;
  unsigned tuningTrials = 0;
};

Progress progressOf(const char* stage, const Listener& listener) {
  return [stage, &listener](size_t done, size_t total) {
    listener(encode<wire::DaemonMessage>([&](auto out) {
      auto progress = out.initProgress();
      progress.setStage(stage);
      progress.setDone(done);
      progress.setTotal(total);
    }));
  };
}

std::string summaryOf(const std::string& hash, const ir::Graph& graph) {
  const auto describe = [&](const std::vector<ir::Port>& ports) {
    std::vector<std::string> lines;
    for (const ir::Port& port : ports) {
      const ir::Type& type = graph[port.node].type;
      if (!port.parameter) lines.push_back(fmt::format("dtype={}, shape={}", nameOf(type.dtype), textOf(type.shape)));
    }
    return lines;
  };
  return encode<wire::DaemonMessage>([&](auto out) {
    auto summary = out.initCompiling();
    summary.setHash(hash);
    const auto inputs = describe(graph.inputs());
    const auto outputs = describe(graph.outputs());
    fillList(summary.initInputs(inputs.size()), inputs);
    fillList(summary.initOutputs(outputs.size()), outputs);
  });
}

class Job {
 public:
  Job(Services& services, wire::CompileRequest::Reader request)
      : services_(services),
        request_(request),
        parser_(services.plugins.framework(viewOf(request.getFramework()))),
        device_(services.plugins.device(viewOf(request.getOptions().getDevice()))),
        target_(device_.target),
        requestKey_(cache::requestKey(viewOf(request.getModel()), parser_.build)) {
    target_.threads = request.getOptions().getThreads();
    if (target_.threads < 1 || target_.threads > kMaxThreads) {
      fail(SOL_INVALID, "a plan needs from 1 to {} threads, not {}", kMaxThreads, target_.threads);
    }
  }

  std::optional<Reply> fromStore() const {
    const auto hash = services_.store.get(requestKey_);
    const auto executable = hash ? services_.store.get(planKey(*hash)) : std::nullopt;
    return executable ? std::optional(reply(*hash, *executable)) : std::nullopt;
  }

  Reply byCompiling(const Listener& listener) {
    const std::string network = services_.flights.share(requestKey_.hash(), [&](const Listener&) { return parse(); });
    const ir::Graph graph = ir::fromBytes(network);
    const std::string hash = canonicalHash(graph);
    const cache::Key key = planKey(hash);
    if (const auto executable = services_.store.get(key)) return reply(hash, *executable);
    if (!request_.getPolicy().getCompile()) {
      fail(SOL_UNAVAILABLE, "network {} is not in the cache, and compiling is turned off", abbreviated(hash));
    }

    listener(summaryOf(hash, graph));
    const auto work = [&](const Listener& everybody) {
      if (auto stored = services_.store.get(key)) return std::move(*stored);
      const std::string miss =
          explainMiss(services_.store, key, viewOf(request_.getPolicy().getName()), request_.getOptions());
      std::string made = compile(network, symbolValues(graph), miss, everybody);
      const bool kept = services_.store.put(key, made, {{"name", request_.getPolicy().getName()}});
      spdlog::info("compiled {}: {} kernels, {} from the store{}", abbreviated(hash), counters_.kernelsCompiled,
                   counters_.kernelHits, kept ? "" : "; the store could not keep it");
      return made;
    };
    return reply(hash, services_.flights.share(key.hash(), work, listener));
  }

 private:
  cache::Key planKey(const std::string& hash) const {
    const auto options = capnp::canonicalize(request_.getOptions());
    return cache::planKey(hash, target_, {options.asChars().begin(), options.asChars().size()});
  }

  // Only IR that the daemon has verified and written out again goes on to the compilers.
  std::string parse() {
    if (const auto hash = services_.store.get(requestKey_)) {
      if (auto stored = services_.store.get(cache::networkKey(*hash))) return std::move(*stored);
    }
    const ir::Graph graph = removeDeadCode(
        ir::fromBytes(services_.parsers.run(TaskKind::PARSE, parser_.path, viewOf(request_.getModel()))));
    verifyNetwork(graph);
    std::string network = toBytes(graph);
    const std::string hash = canonicalHash(graph);
    services_.store.put(cache::networkKey(hash), network);
    services_.store.put(requestKey_, hash);
    return network;
  }

  // For tuning trials.
  std::vector<int64_t> symbolValues(const ir::Graph& graph) const {
    const auto dimensions = request_.getPolicy().getDimensions();
    auto values = vectorOf<int64_t>(request_.getPolicy().getSizes());
    unsigned position = 0;
    for (const ir::Port& port : graph.inputs()) {
      for (const ir::Size& size : graph[port.node].type.shape) {
        const ir::Size::Atom* atom = size.atom();
        if (position < dimensions.size() && atom != nullptr && atom->isLeaf() &&
            static_cast<unsigned>(atom->id) < dimensions.size()) {
          values.resize(std::max<size_t>(values.size(), atom->id + 1), 1);
          values[atom->id] = dimensions[position];
        }
        ++position;
      }
    }
    return values;
  }

  std::string compile(const std::string& network, const std::vector<int64_t>& sizes, const std::string& miss,
                      const Listener& listener) {
    counters_.hit = false;
    KernelForge forge(services_, device_, target_);
    const Decoded<wire::Lowered> lowered(forge.run(TaskKind::LOWER, encode<wire::LowerRequest>([&](auto out) {
                                                     out.setNetwork(dataOf(network));
                                                     out.setDescription(
                                                         *Decoded<wire::Description>(device_.plugin->description));
                                                     fillList(out.initSizes(sizes.size()), sizes);
                                                   })));
    std::vector<KernelOrder> orders;
    for (const auto kernel : lowered->getKernels()) {
      orders.push_back({kernel.getHash(), std::string(viewOf(kernel.getGraph())), vectorOf<int64_t>(kernel.getSizes()),
                        kernel.getLaunches()});
    }
    if (request_.getOptions().getAutotuning()) {
      counters_.tuningTrials =
          tune(forge, orders, request_.getPolicy().getBudgetSeconds(), progressOf("tuning", listener));
    }

    const std::vector<BuiltKernel> kernels = buildAll(forge, orders, progressOf("compiling", listener));
    return encode<wire::Executable>([&](auto out) {
      out.setPlan(lowered->getPlan());
      out.setRuntime(device_.runtime);
      out.setThreads(target_.threads);
      auto symbols = out.initSymbols(kernels.size());
      for (unsigned i = 0; i < kernels.size(); ++i) symbols.set(i, kernels[i].symbol);
      out.setNotes(planNotes(miss, orders, kernels));
      out.setImage(dataOf(forge.link(kernels)));
    });
  }

  std::vector<BuiltKernel> buildAll(KernelForge& forge, const std::vector<KernelOrder>& orders,
                                    const Progress& progress) {
    std::vector<BuiltKernel> kernels(orders.size());
    std::mutex mutex;
    services_.compilers.forEach(orders.size(), [&](size_t i) {
      kernels[i] = forge.build(orders[i].hash, orders[i].graph, orders[i].schedule);
      const std::scoped_lock lock(mutex);
      ++(kernels[i].compiledHere ? counters_.kernelsCompiled : counters_.kernelHits);
      progress(counters_.kernelsCompiled + counters_.kernelHits, orders.size());
    });
    return kernels;
  }

  Reply reply(const std::string& hash, std::string_view executable) const {
    std::string message = encode<wire::DaemonMessage>([&](auto out) {
      auto compiled = out.initCompiled();
      compiled.setHash(hash);
      compiled.setHit(counters_.hit);
      compiled.setKernelsCompiled(counters_.kernelsCompiled);
      compiled.setKernelHits(counters_.kernelHits);
      compiled.setTuningTrials(counters_.tuningTrials);
    });
    return {std::move(message), sealedFile(executable)};
  }

  Services& services_;
  wire::CompileRequest::Reader request_;
  const Plugin& parser_;
  const Device& device_;
  cache::Target target_;
  cache::Key requestKey_;
  Counters counters_;
};

}  // namespace

std::optional<Reply> answerFromStore(Services& services, wire::CompileRequest::Reader request) {
  return Job(services, request).fromStore();
}

Reply answerByCompiling(Services& services, wire::CompileRequest::Reader request, const Listener& listener) {
  return Job(services, request).byCompiling(listener);
}

}  // namespace sol::daemon
