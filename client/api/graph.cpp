#include "client/api/graph.h"

#include "client/api/boundary.h"

using namespace sol;
using api::attempt;
using api::given;
using Json = nlohmann::json;

namespace {

constexpr int kOldestOpset = 7;
constexpr size_t kMostOutputs = 1U << 16U;

SolGraph& beingBuilt(SolGraph* graph) {
  if (given(graph, "the graph")->read) fail(SOL_INVALID, "a graph that was read cannot be added to");
  return *graph;
}

void requireValue(const SolGraph& graph, SolValue value) {
  if (value < 0 || value >= graph.values) fail(SOL_INVALID, "{} is no value of this graph", value);
}

Json attributesIn(const char* text) {
  const auto shallow = [](int depth, auto, const auto&) {
    if (depth > 4) fail(SOL_INVALID, "a node's attributes are nested too deep");
    return true;
  };
  Json attributes = text == nullptr ? Json::object() : Json::parse(text, shallow, false);
  if (!attributes.is_object()) fail(SOL_INVALID, "a node's attributes are a JSON object, and not {:.80}", text);
  return attributes;
}

}  // namespace

client::Model SolGraph::model() const {
  if (read) return *read;
  if (program.at("outputs").empty()) fail(SOL_INVALID, "the graph has no output");
  return {"onnx", program.at("name"),
          program::Program::parse("onnx", program.dump(-1, ' ', false, Json::error_handler_t::replace), memory)};
}

SolStatus sol_graph_load(const char* path, SolGraph** graph) {
  return attempt([&] {
    SolGraph*& result = *given(graph, "the place for the graph");
    result = new SolGraph{client::Model::open(given(path, "the path"))};
  });
}

SolStatus sol_graph_parse(const char* framework, const void* bytes, size_t size, SolGraph** graph) {
  return attempt([&] {
    SolGraph*& result = *given(graph, "the place for the graph");
    result = new SolGraph{client::Model::read(given(framework, "the framework"),
                                              {static_cast<const char*>(given(bytes, "the model")), size})};
  });
}

SolStatus sol_graph_create(const char* name, int opset, SolGraph** graph) {
  return attempt([&] {
    SolGraph*& result = *given(graph, "the place for the graph");
    if (opset < kOldestOpset) fail(SOL_UNSUPPORTED, "opsets start at {}, and not at {}", kOldestOpset, opset);
    Json program{{"name", given(name, "the name")}};
    for (const char* list : {"inputs", "stored", "nodes", "outputs"}) program[list] = Json::array();
    result = new SolGraph{.program = std::move(program), .opset = opset};
  });
}

void sol_graph_free(SolGraph* graph) { delete graph; }

SolStatus sol_graph_add_input(SolGraph* graph, const char* name, DLDataType dtype, const int64_t* shape, size_t rank,
                              SolValue* value) {
  return attempt([&] {
    SolGraph& own = beingBuilt(graph);
    SolValue& result = *given(value, "the place for the value");
    Json sizes = Json::array();
    for (const int64_t size : std::span(rank > 0 ? given(shape, "the shape") : shape, rank))
      sizes.push_back(size >= 0 ? Json(size) : Json(fmt::format("#{}", -1 - size)));
    own.program["inputs"].push_back({{"id", own.values},
                                     {"name", given(name, "the name")},
                                     {"dtype", nameOf(api::dtypeOf(dtype))},
                                     {"shape", sizes}});
    result = own.values++;
  });
}

SolStatus sol_graph_add_constant(SolGraph* graph, const DLTensor* tensor, SolValue* value) {
  return attempt([&] {
    SolGraph& own = beingBuilt(graph);
    SolValue& result = *given(value, "the place for the value");
    const program::Array copy = api::arrayOf(*given(tensor, "the tensor")).copy();
    own.program["stored"].push_back({{"id", own.values}, {"dtype", nameOf(copy.dtype)}, {"shape", copy.shape}});
    own.memory.push_back(copy.data);
    result = own.values++;
  });
}

SolStatus sol_graph_add_node(SolGraph* graph, const char* op, const SolValue* inputs, size_t inputCount,
                             const char* attributes, SolValue* outputs, size_t outputCount) {
  return attempt([&] {
    SolGraph& own = beingBuilt(graph);
    if (std::string_view(given(op, "the operator")).find('.') != std::string_view::npos)
      fail(SOL_UNSUPPORTED, "{:.80} is no operator of ONNX's", op);
    if (outputCount == 0 || outputCount > kMostOutputs)
      fail(SOL_INVALID, "a node has from 1 to {} outputs", kMostOutputs);
    const std::vector<SolValue> in(inputCount > 0 ? given(inputs, "the list of inputs") : inputs, inputs + inputCount);
    for (const SolValue value : in) {
      if (value != SOL_NO_VALUE) requireValue(own, value);
    }
    Json node{{"op", op},
              {"name", fmt::format("node {}", own.program["nodes"].size())},
              {"version", own.opset},
              {"in", in},
              {"attributes", attributesIn(attributes)}};
    for (SolValue& value : std::span(given(outputs, "the place for the outputs"), outputCount))
      node["out"].push_back(value = own.values++);
    own.program["nodes"].push_back(std::move(node));
  });
}

SolStatus sol_graph_add_output(SolGraph* graph, const char* name, SolValue value) {
  return attempt([&] {
    requireValue(beingBuilt(graph), value);
    graph->program["outputs"].push_back({{"id", value}, {"name", given(name, "the name")}});
  });
}
