#include "plugins/devices/llvm/simt.h"

#include <llvm/AsmParser/Parser.h>
#include <llvm/IR/Module.h>
#include <llvm/Support/SourceMgr.h>

#include "plugins/devices/llvm/emitter.h"

namespace sol::codegen {
namespace {

using ir::loop::Fragment;

// LLVM's address spaces, which all three vendors number alike.
constexpr unsigned kGlobalMemory = 1;
constexpr unsigned kSharedMemory = 3;
constexpr int kWidestAccess = 16;
// The smallest of the three vendors' limits.
constexpr size_t kMostParameterBytes = 2048;

class SimtEmitter : public Emitter {
 public:
  SimtEmitter(llvm::Function& function, const gpu::Request& request, const Vendor& vendor)
      : Emitter(function, request.part.program),
        module_(*function.getParent()),
        limits_(request.limits),
        vendor_(vendor) {
    if (request.part.needs.dynamicBytes > 0 && !isEmulated(request)) {
      layOutDynamicMemory();
      return;
    }
    for (const auto& [dtype, length] : program_.shared) {
      llvm::Type* type = llvm::ArrayType::get(storedType(dtype, 1), length);
      // PoCL recognizes a workgroup's array by the kernel's name as a prefix.
      auto* array = new llvm::GlobalVariable(module_, type, false, llvm::GlobalValue::InternalLinkage,
                                             llvm::UndefValue::get(type), fmt::format("run.shared{}", shared_.size()),
                                             nullptr, llvm::GlobalValue::NotThreadLocal, kSharedMemory);
      array->setAlignment(llvm::Align(kWidestAccess));
      shared_.push_back(array);
    }
  }

  // Call it after run(). It makes the grid's spare workgroups return at once.
  void guard() {
    b_.SetInsertPoint(preamble_);
    llvm::BasicBlock* leave = llvm::BasicBlock::Create(b_.getContext(), "", &function_);
    b_.CreateCondBr(b_.CreateICmpULT(group(), number(0)), preamble_->getSuccessor(0), leave);
    preamble_->eraseFromParent();
    b_.SetInsertPoint(leave);
    b_.CreateRetVoid();
  }

 private:
  // All arrays lie in one, whose size the launch gives.
  void layOutDynamicMemory() {
    auto* all = new llvm::GlobalVariable(module_, llvm::ArrayType::get(b_.getInt8Ty(), 0), false,
                                         llvm::GlobalValue::ExternalLinkage, nullptr, "dynamic", nullptr,
                                         llvm::GlobalValue::NotThreadLocal, kSharedMemory);
    all->setAlignment(llvm::Align(kWidestAccess));
    uint64_t offset = 0;
    for (const auto& [dtype, length] : program_.shared) {
      shared_.push_back(llvm::ConstantExpr::getGetElementPtr(b_.getInt8Ty(), all, b_.getInt32(offset)));
      offset += llvm::alignTo(length * bytesOf(dtype), kWidestAccess);
    }
  }

  Value* call(const std::string& name, const std::vector<Value*>& arguments = {}) {
    llvm::Function* callee = module_.getFunction(name);
    if (callee == nullptr) fail(SOL_INTERNAL, "{} has no {}", vendor_.processor.name, name);
    return b_.CreateCall(callee, arguments);
  }

  Value* number(int64_t position) const { return function_.getArg(program_.buffers() + 1 + position); }
  Value* group() {
    return b_.CreateAdd(b_.CreateMul(call("group_y"), b_.getInt32(gpu::kGroupsInRow)), call("group_x"));
  }

  Value* instruction(const Instruction& in) override {
    Value* x = operand(in, 0);
    if (in.fragment != Fragment::None && in.code != Code::Read && in.code != Code::Assign) return fragment(in);
    switch (in.code) {
      case Code::Symbol: return b_.CreateZExt(number(2 + in.immediate), typeOf(in.dtype, 1));
      case Code::Task: return b_.CreateZExt(group(), typeOf(in.dtype, 1));
      case Code::Thread: return b_.CreateZExt(call("thread"), typeOf(in.dtype, 1));
      case Code::Round: return b_.CreateZExt(number(1), typeOf(in.dtype, 1));
      case Code::Approximate: return call(in.op == Op::Exp ? "exp2" : "reciprocal", {x});
      case Code::Fma:
        return b_.CreateIntrinsic(llvm::Intrinsic::fma, {x->getType()}, {x, operand(in, 1), operand(in, 2)});
      case Code::Lane: return b_.CreateExtractElement(x, b_.getInt32(in.immediate));
      case Code::Join: return join(in);
      case Code::Shuffle: return shuffle(x, static_cast<int>(in.immediate));
      case Code::Load: return load(in);
      case Code::Store: return store(in);
      case Code::StoreFragment: return storeSums(in);
      case Code::CopyToShared: {
        const int bytes = in.lanes * bytesOf(in.dtype);
        return call(fmt::format("copy{}", bytes),
                    {address(static_cast<int>(in.immediate), in.dtype, operand(in, 1)), address(in.buffer, in.dtype, x),
                     b_.CreateSelect(operand(in, 2), b_.getInt32(bytes), b_.getInt32(0))});
      }
      case Code::CommitCopies: return call("commit_copies");
      case Code::AwaitCopies:
        return call(in.immediate == 0 ? "await_copies" : fmt::format("await_all_but{}", in.immediate));
      case Code::Barrier: return call("barrier");
      default: break;
    }
    if (narrows(in))
      return b_.CreateExtractElement(narrowed(in.dtype, llvm::Constant::getNullValue(x->getType()), x), 1);
    const bool widens = in.op == Op::Cast && program_.instructions[in.operands[0]].dtype == DType::F16;
    if (!widens) return Emitter::instruction(in);
    return b_.CreateFPExt(b_.CreateBitCast(x, x->getType()->getWithNewType(b_.getHalfTy())),
                          typeOf(in.dtype, in.lanes));
  }

  static bool narrows(const Instruction& in) {
    return in.code == Code::Compute && in.op == Op::Cast && isHalf(in.dtype);
  }

  // Two float32 rounded to 16 bits, which is one instruction.
  Value* narrowed(DType dtype, Value* first, Value* second) {
    if (dtype == DType::BF16) return call("narrow_bf16", {first, second});
    Value* pair = gathered(2, [&](int i) { return i == 0 ? first : second; });
    return b_.CreateBitCast(b_.CreateFPTrunc(pair, pair->getType()->getWithNewType(b_.getHalfTy())), typeOf(dtype, 2));
  }

  Value* join(const Instruction& in) {
    const auto part = [&](int i) -> const Instruction& { return program_.instructions[in.operands[i]]; };
    const bool inPairs = std::ranges::all_of(ir::axesBetween(0, in.lanes), [&](int i) { return narrows(part(i)); });
    if (!inPairs || in.lanes % 2 != 0) return gathered(in.lanes, [&](int i) { return operand(in, i); });
    const auto word = [&](int i) {
      return b_.CreateBitCast(narrowed(in.dtype, operand(part(2 * i), 0), operand(part(2 * i + 1), 0)),
                              b_.getInt32Ty());
    };
    return b_.CreateBitCast(gathered(in.lanes / 2, word), typeOf(in.dtype, in.lanes));
  }

  Value* gathered(size_t lanes, const std::function<Value*(int)>& lane) {
    Value* vector = nullptr;
    for (unsigned i = 0; i < lanes; ++i) {
      Value* element = lane(static_cast<int>(i));
      if (i == 0) vector = llvm::PoisonValue::get(llvm::FixedVectorType::get(element->getType(), lanes));
      vector = b_.CreateInsertElement(vector, element, b_.getInt32(i));
    }
    return vector;
  }

  // As a word of 32 bits. Wider values and booleans go through shared memory instead.
  Value* shuffle(Value* x, int bits) {
    llvm::Type* whole = b_.getIntNTy(x->getType()->getScalarSizeInBits());
    Value* word = b_.CreateZExt(b_.CreateBitCast(x, whole), b_.getInt32Ty());
    Value* moved = call("shuffle", {word, b_.getInt32(bits)});
    return b_.CreateBitCast(b_.CreateTrunc(moved, whole), x->getType());
  }

  Value* address(int buffer, DType dtype, Value* offset) {
    if (buffer <= ir::loop::kShared)
      return b_.CreateGEP(storedType(dtype, 1), shared_.at(ir::loop::kShared - buffer), offset);
    return b_.CreateGEP(storedType(dtype, 1),
                        function_.getArg(buffer == ir::loop::kScratch ? program_.buffers() : buffer),
                        b_.CreateZExt(offset, b_.getInt64Ty()));
  }

  static llvm::Align alignmentOf(const Instruction& in) {
    return llvm::Align(std::min(in.lanes * bytesOf(in.dtype), kWidestAccess));
  }

  Value* load(const Instruction& in) {
    Value* loaded = b_.CreateAlignedLoad(storedType(in.dtype, in.lanes), address(in.buffer, in.dtype, operand(in, 0)),
                                         alignmentOf(in));
    return in.dtype == DType::Bool ? b_.CreateIsNotNull(loaded) : loaded;
  }

  Value* store(const Instruction& in) {
    Value* data = operand(in, 0);
    if (in.dtype == DType::F16 && data->getType()->isFPOrFPVectorTy())
      data = b_.CreateFPTrunc(data, data->getType()->getWithNewType(b_.getHalfTy()));
    return b_.CreateAlignedStore(b_.CreateZExtOrBitCast(data, storedType(in.dtype, in.lanes)),
                                 address(in.buffer, in.dtype, operand(in, 1)), alignmentOf(in));
  }

  Value* fragment(const Instruction& in) {
    const auto sums = static_cast<int>(vendor_.sums.elements.size());
    if (in.code == Code::Splat) return b_.CreateVectorSplat(sums, operand(in, 0));
    if (in.code == Code::Variable)  // The next instruction gives it its first value.
      return llvm::IRBuilder<>(preamble_).CreateAlloca(operand(*std::next(&in), 1)->getType());
    if (in.code == Code::Mma) {
      return call(fmt::format("multiply_{}", nameOf(program_.instructions[in.operands[0]].dtype)),
                  {operand(in, 0), operand(in, 1), operand(in, 2)});
    }
    const bool left = in.fragment == Fragment::A;
    const std::string quick = fmt::format("{}_{}", left ? "left" : "right", in.alongK ? "along" : "across");
    if (isHalf(in.dtype) && module_.getFunction(quick) != nullptr)
      return call(quick, {address(in.buffer, in.dtype, operand(in, 0)), b_.getInt32(in.immediate)});
    const auto places = placesOf((isHalf(in.dtype) ? vendor_.halves : vendor_.singles).at(left ? 0 : 1), in,
                                 operand(in, 0), in.alongK ? 1 : 0);
    return gathered(places.size(), [&](int i) {
      return b_.CreateAlignedLoad(storedType(in.dtype, 1), places[i].first, places[i].second);
    });
  }

  Value* storeSums(const Instruction& in) {
    for (unsigned i = 0; const auto& [place, alignment] : placesOf(vendor_.sums, in, operand(in, 1), 1))
      b_.CreateAlignedStore(b_.CreateExtractElement(operand(in, 0), b_.getInt32(i++)), place, alignment);
    return nullptr;
  }

  // The addresses and alignments of the thread's elements of a fragment, which is contiguous along the coordinate
  // `inner`. LLVM needs the alignments to merge accesses.
  std::vector<std::pair<Value*, llvm::Align>> placesOf(const FragmentLayout& layout, const Instruction& in,
                                                       Value* start, size_t inner) {
    start = b_.CreateTrunc(start, b_.getInt32Ty());
    Value* lane = b_.CreateURem(call("thread"), b_.getInt32(limits_.subgroup));
    const auto stride = [&](size_t axis) { return axis == inner ? 1 : static_cast<int>(in.immediate); };
    llvm::Align aligned(kWidestAccess);
    for (size_t axis = 0; const auto [divisor, count, scale] : layout.origin) {
      const int step = scale * stride(axis++);
      Value* index = b_.CreateURem(b_.CreateUDiv(lane, b_.getInt32(divisor)), b_.getInt32(count));
      start = b_.CreateAdd(start, b_.CreateMul(index, b_.getInt32(step)));
      aligned = llvm::commonAlignment(aligned, int64_t{step} * bytesOf(in.dtype));
    }
    Value* first = address(in.buffer, in.dtype, start);
    std::vector<std::pair<Value*, llvm::Align>> places;
    places.reserve(layout.elements.size());
    for (const auto& [a, b] : layout.elements) {
      const int further = a * stride(0) + b * stride(1);
      places.emplace_back(b_.CreateConstGEP1_32(storedType(in.dtype, 1), first, further),
                          llvm::commonAlignment(aligned, int64_t{further} * bytesOf(in.dtype)));
    }
    return places;
  }

  llvm::Module& module_;
  const gpu::Limits& limits_;
  const Vendor& vendor_;
  std::vector<llvm::Constant*> shared_;
};

llvm::Function& addKernel(llvm::Module& module, const gpu::Request& request) {
  const int inputs = request.part.program.inputs;
  const int buffers = request.part.program.buffers();
  if (8 * (buffers + 1U) + 4 * (request.symbols + 2U) > kMostParameterBytes)
    fail(SOL_UNSUPPORTED, "a kernel has {} buffers, which are too many", buffers);
  llvm::IRBuilder<> types(module.getContext());
  std::vector<llvm::Type*> parameters(buffers + 1, types.getPtrTy(kGlobalMemory));
  parameters.insert(parameters.end(), request.symbols + 2, types.getInt32Ty());
  llvm::Function* kernel = llvm::Function::Create(llvm::FunctionType::get(types.getVoidTy(), parameters, false),
                                                  llvm::Function::ExternalLinkage, "run", module);
  llvm::Function* model = module.getFunction("model");
  kernel->copyAttributesFrom(model);
  kernel->copyMetadata(model, 0);
  model->eraseFromParent();
  kernel->addFnAttr(llvm::Attribute::NoUnwind);
  kernel->setConvergent();
  for (int i = 0; i <= buffers; ++i) {
    kernel->addParamAttr(i, llvm::Attribute::NoAlias);
    if (i < inputs) kernel->addParamAttr(i, llvm::Attribute::ReadOnly);
  }
  return *kernel;
}

}  // namespace

bool isEmulated(const gpu::Request& request) { return std::ranges::count(request.options, kEmulated) > 0; }

gpu::Emitted emitProgram(const gpu::Request& request, const Vendor& vendor) {
  const Machine machine(vendor.processor);
  llvm::LLVMContext context;
  llvm::SMDiagnostic complaint;
  const std::unique_ptr<llvm::Module> module = llvm::parseAssemblyString(vendor.library, complaint, context);
  if (!module) fail(SOL_INTERNAL, "{}: {}", complaint.getLineContents().str(), complaint.getMessage().str());
  machine.adopt(*module);
  for (llvm::Function& function : *module) {
    if (function.isDeclaration()) continue;
    function.setLinkage(llvm::Function::InternalLinkage);
    function.addFnAttr(llvm::Attribute::AlwaysInline);
  }
  SimtEmitter emitter(addKernel(*module, request), request, vendor);
  emitter.run();
  emitter.guard();
  machine.optimize(*module, ("always-inline,globaldce," + vendor.passes).c_str());

  if (vendor.writesText && !isEmulated(request)) {
    const std::string text = machine.assembly(*module);
    return {text, text};
  }
  gpu::Emitted emitted;
  llvm::raw_string_ostream(emitted.source) << *module;
  emitted.code = isEmulated(request) ? emulated(*module, request.part.needs) : machine.object(*module);
  return emitted;
}

}  // namespace sol::codegen
