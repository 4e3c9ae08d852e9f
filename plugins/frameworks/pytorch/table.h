// The operators that the plugin translates. Each file in operators/ adds one kind.
#pragma once

#include "ir/library/arrays.h"
#include "ir/library/functions.h"
#include "plugins/frameworks/pytorch/call.h"

namespace sol::pytorch {

// One tensor or several.
struct Results : std::vector<Value> {
  using vector::vector;
  Results(Value one) : vector{one} {}  // NOLINT(google-explicit-constructor)
};

// Whether results share memory with the first argument.
enum class Sharing : uint8_t { Never, Always, IfStridesAllow };

struct Operator {
  std::function<Results(Call&)> translate;
  Sharing sharing = Sharing::Never;
};

// By the schema's name, without "aten::", the overload, or the underscore of an in-place form.
using Operators = std::map<std::string, Operator>;

const Operators& operators();

// Enters one translation under several names, which are separated by spaces.
void define(Operators& table, std::string_view names, const std::function<Results(Call&)>& translate,
            Sharing sharing = Sharing::Never);
// The same for a function of the argument "self", in the result's dtype.
void defineUnary(Operators& table, std::string_view names, Value (*function)(Value));
// And of "self" and "other".
void defineBinary(Operators& table, std::string_view names, Value (*function)(Value, Value));

void addViews(Operators& table);
void addAssembly(Operators& table);
void addFactories(Operators& table);
void addIndexing(Operators& table);
void addScatters(Operators& table);
void addArithmetic(Operators& table);
void addFunctions(Operators& table);
void addActivations(Operators& table);
void addReductions(Operators& table);
void addSequences(Operators& table);
void addNormalizations(Operators& table);
void addLosses(Operators& table);
void addProducts(Operators& table);
void addAttention(Operators& table);
void addConvolutions(Operators& table);
void addPools(Operators& table);
void addResampling(Operators& table);
void addRecurrent(Operators& table);
void addDraws(Operators& table);

}  // namespace sol::pytorch
