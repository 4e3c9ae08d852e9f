#include <glslang/Public/ResourceLimits.h>
#include <glslang/Public/ShaderLang.h>
#include <glslang/SPIRV/GlslangToSpv.h>

#include <algorithm>
#include <map>
#include <spirv-tools/optimizer.hpp>

#include "plugins/devices/vulkan/shader.h"

namespace sol::vulkan {
namespace {

using Words = std::vector<uint32_t>;

constexpr size_t kHeaderWords = 5;
constexpr size_t kIdBound = 3;
enum Opcode : uint16_t {
  kTypeInt = 21,
  kTypeFloat = 22,
  kConstant = 43,
  kTypeCooperativeMatrix = 4456,
};

// GLSL can give an instruction only numbers, where a matrix type takes ids: of its element, and of four constants.
Words withMatrixTypes(const Words& words) {
  Words result(words.begin(), words.begin() + kHeaderWords);
  std::map<Words, uint32_t> scalarTypes;
  std::vector<Words> instructions;
  for (auto next = words.begin() + kHeaderWords; next != words.end(); next += *next >> 16U)
    instructions.emplace_back(next, next + (*next >> 16U));
  const auto keyOf = [](Words instruction) { return instruction.erase(instruction.begin() + 1), instruction; };
  const auto isScalarType = [](const Words& in) {
    return (in[0] & UINT16_MAX) == kTypeInt || (in[0] & UINT16_MAX) == kTypeFloat;
  };
  for (const Words& in : instructions) {
    if (isScalarType(in)) scalarTypes[keyOf(in)] = in[1];
  }
  // All scalar types move up to the first, so that they come before any matrix.
  bool declared = false;
  for (Words& in : instructions) {
    if (isScalarType(in)) {
      if (std::exchange(declared, true)) continue;
      for (const auto& [key, id] : scalarTypes) {
        Words type = key;
        type.insert(type.begin() + 1, id);
        result.insert(result.end(), type.begin(), type.end());
      }
      continue;
    }
    if ((in[0] & UINT16_MAX) == kTypeCooperativeMatrix) {
      in[2] = scalarTypes.at({3U << 16U | kTypeFloat, in[2]});
      for (uint32_t& operand : std::span(in).subspan(3)) {
        const uint32_t id = result[kIdBound]++;
        result.insert(result.end(), {4U << 16U | kConstant, scalarTypes.at({4U << 16U | kTypeInt, 32, 0}), id,
                                     std::exchange(operand, id)});
      }
    }
    result.insert(result.end(), in.begin(), in.end());
  }
  return result;
}

}  // namespace

std::string toSpirv(const std::string& glsl, const std::vector<std::string>& options) {
  static const bool started = glslang::InitializeProcess();
  const auto has = [&](const char* option) { return std::ranges::count(options, option) > 0; };
  const auto rules =
      static_cast<EShMessages>(EShMsgSpvRules | EShMsgVulkanRules | (has("-g") ? EShMsgDebugInfo : EShMsgDefault));
  glslang::TShader shader(EShLangCompute);
  const char* text = glsl.c_str();
  shader.setStrings(&text, 1);
  shader.setEnvInput(glslang::EShSourceGlsl, EShLangCompute, glslang::EShClientVulkan, 100);
  shader.setEnvClient(glslang::EShClientVulkan, glslang::EShTargetVulkan_1_2);
  shader.setEnvTarget(glslang::EShTargetSpv, glslang::EShTargetSpv_1_5);
  glslang::TProgram program;
  program.addShader(&shader);
  if (!started || !shader.parse(GetDefaultResources(), 460, false, rules) || !program.link(rules))
    fail(SOL_INTERNAL, "glslang refuses a kernel: {:.1000}{:.1000}", shader.getInfoLog(), program.getInfoLog());

  // The optimiser is as old as glslang, and would not know the matrices.
  const bool matrices = glsl.find("SPV_KHR_cooperative_matrix") != std::string::npos;
  glslang::SpvOptions settings;
  settings.generateDebugInfo = has("-g");
  settings.disableOptimizer = true;
  Words words;
  glslang::GlslangToSpv(*program.getIntermediate(EShLangCompute), words, &settings);
  if (matrices) {
    words = withMatrixTypes(words);
  } else if (has("-O") || has("-Os")) {
    spvtools::Optimizer optimizer(SPV_ENV_VULKAN_1_2);
    if (has("-O")) {
      optimizer.RegisterPerformancePasses();
    } else {
      optimizer.RegisterSizePasses();
    }
    if (!optimizer.Run(words.data(), words.size(), &words)) fail(SOL_INTERNAL, "the SPIR-V optimiser refuses a kernel");
  }
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(uint32_t)};
}

std::string glslangVersion() {
  const glslang::Version version = glslang::GetVersion();
  return fmt::format("{}.{}.{}", version.major, version.minor, version.patch);
}

}  // namespace sol::vulkan
