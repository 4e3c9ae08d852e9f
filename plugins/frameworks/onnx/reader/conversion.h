// Turns a ModelProto into a program. Functions are inlined, and names are replaced by ids.
#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "plugins/frameworks/onnx/reader/tensors.h"

namespace sol::onnx {

using Json = nlohmann::json;
using Ids = std::vector<int>;

inline constexpr int64_t kNewestOpset = 29;

class Conversion {
 public:
  Conversion(std::filesystem::path path, const SolStorage& storage) : path_(std::move(path)), storage_(storage) {}

  Json run(const Message& model);

 private:
  using Attributes = std::map<std::string, Message>;
  using Versions = std::map<std::string, int64_t>;  // By domain.

  // What the nodes of one graph or function see, and where they go.
  struct Scope {
    const Scope* outer;
    const Versions* versions;
    const Attributes* arguments;  // Of the function that this is in.
    Json* nodes;
    int depth;
    std::map<std::string, int> names;
  };

  // A node, with its inputs and its attributes resolved.
  struct Use {
    std::string op;
    std::string name;
    Ids in;
    size_t results;
    Attributes attributes;

    int64_t integer(const std::string& attribute, int64_t fallback) const;
    std::vector<int64_t> integers(const std::string& attribute) const;
    Message graph(const std::string& attribute) const;
    int at(size_t position) const { return position < in.size() ? in[position] : -1; }
  };

  // In conversion.cpp.
  static Versions versionsIn(const std::vector<Message>& imports);
  static Scope inside(const Scope& scope, Json& nodes);
  static int lookUp(const Scope& scope, const std::string& name);
  Json portOf(const Message& info, int id, bool isInput);
  int store(const Message& tensor, const std::string& name, bool isWeight);
  int store(DType dtype, const std::vector<int64_t>& shape, std::string_view bytes);
  int number(int64_t value);
  int truth(bool value);
  Ids convert(Scope& scope, const Message& graph, const Ids& inputs);
  void addNodes(Scope& scope, const std::vector<Message>& nodes);
  Json sourceOf(const Scope& scope, const Use& use, const std::string& domain) const;
  Ids call(Scope& scope, const Use& use, const Message& function);
  int constantOf(const Use& use);
  Ids addOperator(Scope& scope, Use use, int64_t version);
  Ids addExtension(Scope& scope, Use use, const std::string& domain);
  void dropZeroPoints(Use& use) const;
  Json attributesOf(Use& use);
  void followTypes(const Use& use, const Ids& out, Json& attributes);
  Ids emit(Scope& scope, const std::string& op, const std::string& name, const Ids& in, size_t results,
           Json attributes = Json::object());

  // In control.cpp. Nothing for any other operator.
  std::optional<Ids> addControl(Scope& scope, const Use& use, int64_t version);
  Ids addIf(Scope& scope, const Use& use);
  Ids addLoop(Scope& scope, const Use& use);
  Ids addScan(Scope& scope, const Use& use);
  struct Repetition;
  Ids repeat(Scope& scope, const Use& use, const Repetition& how);

  // In expansions.cpp. Nothing for an operator that is one node of the program.
  std::optional<Ids> addExpansion(Scope& scope, const Use& use, int64_t version);
  Ids addSuppression(Scope& scope, Use use, int64_t version);
  Ids addDropout(Scope& scope, Use use, int64_t version);
  Ids addWithDecodedScale(Scope& scope, Use use, int64_t version);
  Ids addFlexAttention(Scope& scope, const Use& use);

  // In opsets.cpp. Drops the attributes that opset 7 retired, and fails for a node whose meaning SOL does not know.
  static Use upgraded(Use use, int64_t version);

  // In optionals.cpp. Nothing for any other operator.
  std::optional<Ids> addOptional(Scope& scope, const Use& use);
  // Each returns a value that already has that form as it is. A content of -1 makes an empty optional.
  int optionalOf(Scope& scope, const std::string& name, int content);
  int contentOf(Scope& scope, const std::string& name, int id);

  std::filesystem::path path_;
  std::string_view file_;
  const SolStorage& storage_;
  std::map<std::string, Message> functions_;
  std::vector<Json> stored_;
  std::map<int, size_t> weights_;       // Their places among the stored tensors.
  std::map<int, std::string> codings_;  // The element types that the IR lacks.
  std::set<std::string> replaceable_;   // The weights that a call may give other values for.
  std::set<int> zeros_;                 // The other integer weights that are all zeros.
  // The optional values, each with its content or -1 if it is empty. Nothing if only a run can tell.
  std::map<int, std::optional<int>> optionals_;
  int values_ = 0;
  size_t work_ = 0;
};

}  // namespace sol::onnx
