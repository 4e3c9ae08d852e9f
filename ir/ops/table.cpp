#include <algorithm>

#include "ir/ops/rows.h"

namespace sol::ir {

std::span<const OpInfo> operators() {
  static const std::vector<OpInfo> table = [] {
    std::vector<OpInfo> all;
    for (const auto rows : {elementwiseRows(), compositeFunctionRows(), arrayRows(), reductionRows(), contractionRows(),
                            attentionRows(), controlRows(), libraryRows(), quantizationRows()})
      all.insert(all.end(), rows.begin(), rows.end());
    std::ranges::sort(all, {}, &OpInfo::op);
    for (size_t i = 0; i < all.size(); ++i) {
      if (static_cast<size_t>(all[i].op) != i) fail(SOL_INTERNAL, "operator {} has no row, or several", i);
    }
    return all;
  }();
  return table;
}

}  // namespace sol::ir
