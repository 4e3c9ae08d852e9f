// The operators that the plugin translates. Each file in operators/ adds one kind.
#pragma once

#include "plugins/frameworks/common/operators/arithmetic.h"
#include "plugins/frameworks/common/operators/matmuls.h"
#include "plugins/frameworks/pytorch/call.h"

namespace sol::pytorch {

// Whether results share memory with the first argument.
enum class Sharing : uint8_t { Never, Always, IfStridesAllow };

// By the schema's name, without "aten::", the overload, or the underscore of an in-place form. Another
// library's operator keeps its namespace.
using Operators = OperatorTable<Call, Sharing>;

const Operators& operators();

// As torch.nn.functional.linear, with the arguments of these names. The bias may be missing.
Value linear(Call& c, Value x, const std::string& weight, const std::string& bias);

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
void addMatmuls(Operators& table);
void addAttention(Operators& table);
void addConvolutions(Operators& table);
void addPools(Operators& table);
void addResampling(Operators& table);
void addRecurrent(Operators& table);
void addPacking(Operators& table);
void addSelections(Operators& table);
void addQuantization(Operators& table);
void addDraws(Operators& table);
void addCaches(Operators& table);

}  // namespace sol::pytorch
