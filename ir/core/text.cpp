#include "ir/core/text.h"

#include <algorithm>
#include <charconv>

namespace sol::ir {
namespace {

std::string portText(const Port& port) {
  const std::string text =
      std::ranges::is_sorted(port.order) ? "" : fmt::format(" order [{}]", fmt::join(port.order, ", "));
  std::string more = port.differentiable ? " differentiable" : "";
  if (port.texture > 0) more += fmt::format(" image {}", port.texture);
  if (port.alias >= 0) more += fmt::format(" alias {}", port.alias);
  if (port.appends) more += " appends";
  if (const auto& part = port.subarray)
    more += fmt::format(" at {} strides {} of {}", part->offset.text(), textOf(part->strides), part->elements.text());
  return text + more;
}

void print(const Graph& graph, const std::string& indent, std::string& text) {
  const auto out = std::back_inserter(text);
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    fmt::format_to(out, "{}%{} = ", indent, id);
    if (node.op == Op::Input) {
      const Port& port = graph.portOf(node);
      fmt::format_to(out, "{} : {}{}\n", port.parameter ? "parameter" : "input", node.type.text(), portText(port));
      continue;
    }
    text += infoOf(node.op).name;
    for (const NodeId operand : node.operands) fmt::format_to(out, " %{}", operand);
    if (!node.attributes.empty()) text += " " + textOf(node.attributes);
    if (node.op == Op::Constant) text += " " + node.value.text(node.type.dtype);
    if (!node.isTuple()) text += " : " + node.type.text();
    if (node.checkpoint != 0) fmt::format_to(out, " checkpoint {}", node.checkpoint);
    for (const auto& region : node.regions) {
      text += " {\n";
      print(*region, indent + "  ", text);
      text += indent + "}";
    }
    text += '\n';
  }
  for (const Size& size : graph.assumptions()) fmt::format_to(out, "{}assume {}\n", indent, size.text());
  for (const NodeId check : graph.checks()) fmt::format_to(out, "{}check %{}\n", indent, check);
  for (const Port& port : graph.outputs()) {
    fmt::format_to(out, "{}output %{}{}\n", indent, port.node, portText(port));
  }
}

class Reader {
 public:
  explicit Reader(std::string_view text) : rest_(text) {}

  Graph whole() {
    Graph result = graph();
    if (!rest_.empty()) unexpected("a statement");
    return result;
  }

 private:
  using Names = std::map<int64_t, NodeId>;

  [[noreturn]] void unexpected(std::string_view wanted) const {
    fail(SOL_INVALID, "graph text: expected {} at \"{}\"", wanted, rest_.substr(0, rest_.find('\n')));
  }

  void skipSpace() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size())); }

  bool accept(std::string_view token) {
    skipSpace();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) unexpected(token);
  }

  std::string_view word() {
    skipSpace();
    const std::string_view found = rest_.substr(0, rest_.find_first_of(" \t\r\n[:"));
    rest_.remove_prefix(found.size());
    return found;
  }

  template <class T>
  T number(std::string_view& text) const {
    T value{};
    const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
    if (error != std::errc()) unexpected("a number");
    text.remove_prefix(end - text.begin());
    return value;
  }

  int64_t integer() {
    skipSpace();
    return number<int64_t>(rest_);
  }

  Size factor() {
    if (accept("#")) return Size::symbol(number<int>(rest_));
    if (accept("-")) return factor() * -1;
    for (const std::string_view function : {"div(", "min(", "max("}) {
      if (!accept(function)) continue;
      const Size a = size();
      expect(",");
      const Size b = size();
      expect(")");
      return function == "div(" ? a / b : function == "min(" ? min(a, b) : max(a, b);
    }
    return integer();
  }

  Size size() {
    Size term = factor();
    while (accept("*")) term = term * factor();
    return accept("+") || rest_.starts_with('-') ? term + size() : term;
  }

  // After the opening bracket.
  Shape sizes() {
    Shape list;
    while (!accept("]")) {
      if (!list.empty()) expect(",");
      list.push_back(size());
    }
    return list;
  }

  Type type() {
    expect(":");
    const auto dtype = dtypeNamed(word());
    if (!dtype) unexpected("a dtype before this");
    expect("[");
    return {*dtype, sizes()};
  }

  // What follows a port's type or node.
  Port port(int rank) {
    Port found{0, accept("order [") ? axesOf(sizes()) : axesBetween(0, rank)};
    found.differentiable = accept("differentiable");
    if (accept("image")) found.texture = static_cast<int>(integer());
    if (accept("alias")) found.alias = static_cast<int>(integer());
    found.appends = accept("appends");
    if (!accept("at ")) return found;
    Subarray& part = found.subarray.emplace(Subarray{size()});
    expect("strides [");
    part.strides = sizes();
    expect("of");
    part.elements = size();
    return found;
  }

  // After the percent sign.
  NodeId reference(const Names& names) {
    const auto found = names.find(integer());
    if (found == names.end()) unexpected("a defined node before this");
    return found->second;
  }

  NodeId node(Graph& graph, const Names& names) {
    const std::string_view name = word();
    if (name == "input" || name == "parameter") {
      const Type declared = type();
      Port own = port(declared.rank());
      own.parameter = name == "parameter";
      return graph.addInput(declared, std::move(own));
    }
    const auto op = opNamed(name);
    if (!op) fail(SOL_INVALID, "graph text: unknown operator \"{}\"", name);
    Node result{*op};
    // A tuple has no type to end its line.
    while (rest_.starts_with(" %") && accept("%")) result.operands.push_back(reference(names));
    if (accept("[")) result.attributes = sizes();
    std::string_view literal = *op == Op::Constant ? word() : "0";
    result.type = result.isTuple() ? Type{DType::Bool, {0}} : type();
    const DType dtype = result.type.dtype;
    result.value = isFloat(dtype)
                       ? Scalar::ofReal(dtype, dtype == DType::F64 ? number<double>(literal) : number<float>(literal))
                       : Scalar::ofInteger(dtype, number<int64_t>(literal));
    if (accept("checkpoint")) result.checkpoint = static_cast<int>(integer());
    while (accept("{")) {
      result.regions.push_back(std::make_shared<const Graph>(this->graph()));
      expect("}");
    }
    return graph.add(std::move(result));
  }

  Graph graph() {
    Graph result;
    Names names;
    for (;;) {
      if (accept("%")) {
        const int64_t name = integer();
        expect("=");
        names[name] = node(result, names);
      } else if (accept("assume")) {
        result.assume(size());
      } else if (accept("check %")) {
        result.addCheck(reference(names));
      } else if (accept("output %")) {
        const NodeId id = reference(names);
        Port own = port(result[id].type.rank());
        own.node = id;
        result.addOutput(std::move(own));
      } else {
        return result;
      }
    }
  }

  std::string_view rest_;
};

}  // namespace

std::string toText(const Graph& graph) {
  std::string text;
  print(graph, "", text);
  return text;
}

Graph fromText(std::string_view text) { return Reader(text).whole(); }

}  // namespace sol::ir
