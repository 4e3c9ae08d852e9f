#include "client/program/lists.h"

#include <algorithm>

#include "sdk/error.h"

namespace sol::program {
namespace {

using Arrays = std::vector<Array>;

constexpr int64_t kLongestList = 1 << 24;

List listOf(Arrays items) { return std::make_shared<const Arrays>(std::move(items)); }

const Arrays& listIn(const Value& value) {
  const auto* list = std::get_if<List>(&value);
  if (list == nullptr) fail(SOL_INVALID, "a list is needed, and there is {}", value.index() == 0 ? "none" : "a tensor");
  return **list;
}

size_t lengthOf(int64_t count) {
  if (count < 0 || count > kLongestList) fail(SOL_UNSUPPORTED, "a list cannot have {} tensors", count);
  return count;
}

// Resolves a possibly negative index. `beyond` is 1 if the index may be one past the end.
size_t placeIn(const Arrays& items, const Value& given, int64_t beyond = 0) {
  const int64_t place = numberIn(given);
  if (place < -std::ssize(items) || place >= std::ssize(items) + beyond)
    fail(SOL_INVALID, "its position {} is out of range for {} tensors", place, items.size());
  return place < 0 ? place + items.size() : place;
}

// An unset element reads as zeros, with the type of the first element that is set.
Array filled(const Arrays& items, size_t place) {
  if (items[place].data) return items[place];
  const auto like = std::ranges::find_if(items, [](const Array& item) { return item.data != nullptr; });
  if (like == items.end()) fail(SOL_UNSUPPORTED, "it reads a list in which nothing has been set");
  return Array::zeros(like->dtype, like->shape);
}

struct Cut {
  int64_t axis;
  bool keeps;
  bool reverses;
};

Array joinAll(const Arrays& items, const Cut& cut, Tape* tape) {
  Arrays parts;
  for (size_t i = 0; i < items.size(); ++i) parts.push_back(filled(items, cut.reverses ? items.size() - 1 - i : i));
  Array whole = join(parts, cut.axis, cut.keeps);
  if (std::ranges::count(parts, 0, &Array::variable) == std::ssize(parts)) return whole;
  tape->watch(whole);
  std::vector<int64_t> lengths;
  std::vector<int64_t> variables;
  for (const Array& part : parts) {
    lengths.push_back(cut.keeps ? part.shape[axisIn(cut.axis, part.shape.size())] : 1);
    variables.push_back(part.variable);
  }
  tape->record([=, own = whole.variable](Tape::Gradients& gradients) {
    const std::optional<Array> given = gradients.take(own);
    Arrays terms = given ? split(*given, cut.axis, lengths, cut.keeps) : Arrays();
    for (size_t i = 0; i < terms.size(); ++i) gradients.add(variables[i], std::move(terms[i]));
  });
  return whole;
}

// `how` is nothing, the length of each part, or a length for each.
Arrays splitAll(const Array& whole, const Value& how, const Cut& cut, Tape* tape) {
  const int64_t size = whole.shape[axisIn(cut.axis, whole.shape.size())];
  std::vector<int64_t> lengths;
  if (how.index() != 0 && !arrayIn(how).shape.empty()) {
    for (int64_t i = 0; i < arrayIn(how).count(); ++i) lengths.push_back(arrayIn(how).integer(i));
  } else {
    const int64_t each = how.index() == 0 ? 1 : numberIn(how);
    if (each < 1) fail(SOL_INVALID, "it cannot make parts of length {}", each);
    lengths.resize(lengthOf(size / each), each);
    if (size % each != 0) lengths.push_back(size % each);
  }
  Arrays parts = split(whole, cut.axis, lengths, cut.keeps);
  if (whole.variable != 0 && !parts.empty()) {
    Arrays forms;
    for (Array& part : parts) {
      tape->watch(part);
      forms.emplace_back(part).data = nullptr;
    }
    tape->record([=, own = whole.variable](Tape::Gradients& gradients) {
      Arrays terms;
      for (const Array& form : forms) {
        std::optional<Array> term = gradients.take(form.variable);
        terms.push_back(term ? std::move(*term) : Array::zeros(form.dtype, form.shape));
      }
      gradients.add(own, join(terms, cut.axis, cut.keeps));
    });
  }
  if (cut.reverses) std::ranges::reverse(parts);
  return parts;
}

}  // namespace

const Array& arrayIn(const Value& value) {
  const auto* array = std::get_if<Array>(&value);
  if (array == nullptr)
    fail(SOL_INVALID, "a tensor is needed, and there is {}", value.index() == 0 ? "none" : "a list");
  return *array;
}

int64_t numberIn(const Value& value) {
  if (arrayIn(value).count() != 1) fail(SOL_INVALID, "one number is needed, and there is {}", arrayIn(value).text());
  return arrayIn(value).integer(0);
}

Value runListStep(const Block::OwnStep& step, std::vector<Value> operands, Tape* tape) {
  const std::string& op = step.node->op;
  if (op == "sol.list") {
    Arrays items(operands.size());
    std::ranges::transform(operands, items.begin(), arrayIn);
    return listOf(std::move(items));
  }
  operands.resize(3);
  const auto number = [&](const char* name) { return step.numbers.contains(name) ? step.numbers.at(name) : 0; };
  const Cut cut{number("axis"), number("keeps") != 0, number("reverse") != 0};
  if (op == "sol.reserve") return listOf(Arrays(lengthOf(numberIn(operands[0]))));
  if (op == "sol.split") return listOf(splitAll(arrayIn(operands[0]), operands[1], cut, tape));
  const Arrays& given = listIn(operands[0]);
  if (op == "sol.length") return Array::of(std::ssize(given));
  if (op == "sol.get") return filled(given, placeIn(given, operands[1]));
  if (op == "sol.join" && given.empty() && !step.blank) fail(SOL_INVALID, "it joins no tensors");
  if (op == "sol.join") return given.empty() ? step.blank.value_or(Array()) : joinAll(given, cut, tape);
  Arrays items = given;
  if (op == "sol.set") {
    if (numberIn(operands[1]) >= std::ssize(items) && number("grows") != 0)
      items.resize(lengthOf(numberIn(operands[1])) + 1);
    items[placeIn(items, operands[1])] = arrayIn(operands[2]);
  } else if (op == "sol.insert") {
    items.insert(items.begin() + (operands[2].index() == 0 ? items.size() : placeIn(items, operands[2], 1)),
                 arrayIn(operands[1]));
  } else if (op == "sol.erase") {
    items.erase(items.begin() + placeIn(items, operands[1].index() == 0 ? Array::of(-1) : operands[1]));
  } else {
    fail(SOL_UNSUPPORTED, "a program has no such step");
  }
  return listOf(std::move(items));
}

}  // namespace sol::program
