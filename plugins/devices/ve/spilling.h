// LLVM 22 cannot spill the Vector Engine's vector registers, and aborts where it would have to.
#pragma once

namespace llvm {
class Function;
}

namespace sol::ve {

// Keeps the least used vectors on the stack, so that the others always fit. No later pass may reorder or merge them.
void spillVectors(llvm::Function& function);

}  // namespace sol::ve
