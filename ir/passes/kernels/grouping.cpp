// Merges a root into the kernel that makes what it reads, or that reads the same tensor, so that memory is passed over
// once. Two kinds of groups result:
//
//   roots of one shape, which read each other element by element, such as a matmul and its activation;
//   reductions of the same rows, or on a CPU of short columns, with what is computed for each row or each element, such
//   as a norm's backward pass.
//
// On a SIMT device, where a launch costs as much as a pass over megabytes, there are two more:
//
//   reductions of the same columns that do not read each other's results, such as batch norm's statistics;
//   small roots of one shape that have nothing to do with each other, such as the casts of a model's weights.
#include <utility>

#include "ir/passes/kernels/fused_graph.h"

namespace sol::ir {
namespace {

// A root moves past at most this many launches, so that tensors do not live much longer than they did.
constexpr int kFarthestMove = 32;
constexpr int kFarthestSmallMove = 256;
// A row of at most this many elements needs no more than one task, however few rows there are.
constexpr int64_t kShortRow = 8192;
constexpr int64_t kShortRowOfWorkgroup = 1 << 18;
// A root of at most this many elements may be computed long before it is needed, or long after it could have been.
constexpr int64_t kSmallRoot = 1 << 22;
// A group may have this many times the operators of a single root.
constexpr int kRootsOfOperators = 3;

struct Rows {
  Shape shape;
  Axes axes;
  bool areColumns = false;  // Whether the innermost axis in memory is one that stays.

  Shape reduced() const {
    Shape result = shape;
    for (const int axis : axes) result[axis] = 1;
    return result;
  }
  friend bool operator==(const Rows&, const Rows&) = default;
};

// A group, or one root that may join a group.
struct Candidate {
  Group roots;
  int position = 0;
  bool isClosed = false;  // Whether it merges with nothing.
  bool hasContraction = false;
  bool hasUpdate = false;
  bool isSmall = false;     // Whether all its roots are small, and each reads only a port or a library's result.
  std::set<int> followers;  // The groups that must run after it.
  int operators = 0;
  std::optional<Rows> rows;
  std::set<DType> reducedTypes;
  bool hasComposite = false;
  std::map<Shape, Axes> orders;  // For each shape of its values, their layout without the dimensions of size 1.
  WalkOffsets offsets;
  std::set<NodeId> reads;

  bool isElementwise() const { return !hasContraction && !rows && !hasUpdate; }
};

Axes withoutUnits(Axes order, const Shape& shape) {
  std::erase_if(order, [&](int axis) { return shape[axis] == 1; });
  return order;
}

class Grouping {
 public:
  explicit Grouping(const FusedGraph& fused)
      : fused_(fused), groupOf_(fused.graph.size(), kNoNode), readers_(fused.graph.size()), users_(fused.graph.size()) {
    for (NodeId id = 0; id < fused.graph.size(); ++id) {
      if (!fused.isRoot(id)) continue;
      for (const FusedGraph::Read& read : fused.readsOf(id)) users_[read.id].insert(id);
      if (!isWriter(fused[id])) continue;
      for (const NodeId source : fused.sourcesOf(fused[id].operands.front())) users_[source].insert(id);
    }
  }

  std::vector<Group> run() {
    for (NodeId id = 0; id < fused_.graph.size(); ++id) {
      if (fused_[id].op == Op::Result) groupOf_[id] = groupOf_[fused_[id].operands.front()];
      if (fused_.isRoot(id)) place(id);
      if (groupOf_[id] != kNoNode && isCheck(id)) lastCheck_ = std::max(lastCheck_, groups_[groupOf_[id]].position);
    }
    std::erase_if(groups_, [](const Candidate& group) { return group.roots.empty(); });
    std::ranges::sort(groups_, {}, &Candidate::position);
    return mapped(groups_, &Candidate::roots);
  }

 private:
  bool isCheck(NodeId id) const { return std::ranges::count(fused_.graph.checks(), id) > 0; }

  void addAnchor(const Node& node, Candidate& own) const {
    own.hasContraction = node.family() == Family::Contraction && !isAttention(node);
    if (node.family() != Family::Reduction) {
      own.isClosed = own.isClosed || !own.hasContraction;
      return;
    }
    const NodeId operand = node.operands.front();
    Rows rows{fused_[operand].type.shape, axesOf(node)};
    const Axes order = withoutUnits(fused_.layouts[operand], rows.shape);
    const Size length = product(pick(rows.shape, rows.axes));
    const bool liesAlong = !order.empty() && std::ranges::count(rows.axes, order.back()) > 0;
    const int fewest = fused_.device.rowsOfGroup;
    const bool simt = fused_.device.simt;
    const bool isShort = provablyLess(length, (simt ? kShortRowOfWorkgroup : kShortRow) + 1);
    const bool hasTasks = provablyNonNegative(product(rows.reduced()) - fewest) || isShort;
    rows.areColumns = simt && !liesAlong && !order.empty() && node.type.shape != rows.shape;
    // On a CPU, a vector of short columns stays in the cache as a row does.
    const bool staysInCache =
        liesAlong ? hasTasks : !simt && fused_.device.channelBlock > 0 && length.nominal() <= kShortRow;
    own.isClosed = own.isClosed || fewest == 0 || !(rows.areColumns || staysInCache) || own.hasUpdate;
    own.rows = rows;
    own.orders.emplace(rows.shape, order);
    own.reducedTypes = {node.type.dtype};
    own.hasComposite = infoOf(node.op).isComposite();
  }

  bool isSmall(const Shape& shape, const std::set<NodeId>& reads) const {
    const auto isGiven = [&](NodeId id) { return fused_[id].op == Op::Input || fused_[id].op == Op::Result; };
    const Size elements = product(shape);
    return elements.isConstant() && elements.constant() <= kSmallRoot && std::ranges::all_of(reads, isGiven);
  }

  Candidate describe(NodeId root) const {
    const Node& node = fused_[root];
    const Shape& shape = fused_[fused_.valueOf(root)].type.shape;
    Candidate own{.roots = {root}, .position = next_, .hasUpdate = node.op == Op::Update};
    own.isClosed = fused_.frozen[root] || isCheck(root) || product(shape) == 0 || node.op == Op::Pack;
    own.orders.emplace(shape, withoutUnits(fused_.orderOfValue(root), shape));
    if (own.hasUpdate) own.offsets = fused_.walks.offsetsOf(root);
    for (const FusedGraph::Read& read : fused_.readsOf(root)) {
      if (read.id != root && fused_.isMaterialized(read.id)) {
        own.reads.insert(read.id);
        continue;
      }
      own.operators += fused_[read.id].family() == Family::Elementwise ? 1 : 0;
      own.offsets.merge(WalkOffsets(fused_.walks.offsetsOf(read.id)));
      if (isAnchor(fused_[read.id])) addAnchor(fused_[read.id], own);
    }
    own.isSmall = fused_.device.simt && own.isElementwise() && isSmall(shape, own.reads);
    // Only a kernel of its own can vouch for the order in which it reads and writes one buffer.
    own.isClosed = own.isClosed || (isWriter(node) && own.reads.contains(node.operands.front()));
    return own;
  }

  // Whether the two can share their loops.
  bool haveOneDomain(const Candidate& group, const Candidate& own) const {
    if (group.rows && own.rows && group.rows != own.rows) return false;
    const std::optional<Rows>& rows = group.rows ? group.rows : own.rows;
    if (rows && (group.hasContraction || group.hasUpdate || own.hasUpdate)) return false;
    const bool mixesTypes = group.rows && own.rows && group.reducedTypes != own.reducedTypes;
    if (mixesTypes && (group.hasComposite || own.hasComposite)) return false;
    std::map<Shape, Axes> orders = group.orders;
    for (const auto& [shape, order] : own.orders) {
      if (orders.emplace(shape, order).first->second != order) return false;
    }
    if (!rows) return orders.size() == 1;
    return orders.size() == orders.count(rows->shape) + orders.count(rows->reduced());
  }

  // Whether the root reads the group's values only at its own element, or in its own row.
  bool readsAligned(int group, NodeId root, const std::optional<Rows>& rows) const {
    const auto staysInRow = [&](const Node& node) {
      if (fused_.keepsOrder(node) || !rows) return fused_.keepsOrder(node);
      const bool spreads = node.op == Op::Broadcast && node.type.shape == rows->shape &&
                           fused_[node.operands.front()].type.shape == rows->reduced();
      return (spreads && !rows->areColumns) || node.family() == Family::Reduction;
    };
    return std::ranges::all_of(fused_.readsOf(root, staysInRow), [&](const FusedGraph::Read& read) {
      return groupOf_[read.id] != group || (read.aligned && fused_[read.id].op != Op::Update);
    });
  }

  // An update may follow another of the same tensor in one kernel, if they write different elements.
  bool extendsChain(int group, NodeId root) const {
    const Node& node = fused_[root];
    const Shape& counts = fused_[UpdateView{node}.part()].type.shape;
    Node window{Op::Slice, {}, UpdateView{node}.starts(), {node.type.dtype, counts}};
    window.attributes.resize(2 * counts.size(), 1);
    for (NodeId id = UpdateView{node}.base(); groupOf_[id] == group; id = UpdateView{fused_[id]}.base()) {
      if (fused_[id].op != Op::Update || fused_.uses[id] > 1) return false;
      window.operands = {UpdateView{fused_[id]}.base()};
      if (overlapOf(fused_.graph, window, fused_[id]) != Overlap::None) return false;
    }
    return true;
  }

  // At most how many of the two's roots have to be stored.
  int outputsOf(const Candidate& group, const Candidate& own) const {
    std::set<NodeId> roots(group.roots.begin(), group.roots.end());
    roots.insert(own.roots.begin(), own.roots.end());
    return static_cast<int>(std::ranges::count_if(
        roots, [&](NodeId id) { return fused_.cuts[id] != Cut::Shared || !std::ranges::includes(roots, users_[id]); }));
  }

  // Whether a contraction's kernel can take in an elementwise group whose values it would otherwise read from memory.
  // In a backward pass, such is the activation that is computed again for the weights' gradient.
  bool canBeEpilogue(const Candidate& group, const Candidate& own) const {
    const auto isRead = [&](NodeId id) { return own.reads.contains(id); };
    const auto overwrites = [&](NodeId id) { return fused_.overwritten[id] != kNoNode; };
    return !fused_.device.simt && group.isElementwise() && !own.hasUpdate && std::ranges::any_of(group.roots, isRead) &&
           std::ranges::none_of(group.roots, overwrites);
  }

  bool fitOneKernel(const Candidate& group, const Candidate& own) const {
    const DeviceTraits& device = fused_.device;
    if (group.isClosed || own.isClosed || device.mostOutputs == 1) return false;
    if (own.hasContraction && !canBeEpilogue(group, own)) return false;
    const bool isFull = outputsOf(group, own) > device.mostOutputs ||
                        group.operators + own.operators > device.fusionLimit * kRootsOfOperators;
    return !isFull && !areDifferentSteps(own.offsets, group.offsets) && haveOneDomain(group, own);
  }

  bool canShareKernel(int number, const Candidate& own) const {
    const Candidate& group = groups_[number];
    const NodeId root = own.roots.front();
    if (!fitOneKernel(group, own)) return false;
    if (own.hasUpdate) {
      const NodeId base = UpdateView{fused_[root]}.base();
      const auto isMember = [&](NodeId id) { return id != base && groupOf_[id] == number; };
      if (!extendsChain(number, root) || std::ranges::any_of(fused_.sourcesOf(base), isMember)) return false;
    }
    return readsAligned(number, root, group.rows ? group.rows : own.rows);
  }

  // The groups that it would save memory traffic to join, the latest first.
  std::vector<int> partnersOf(const Candidate& own, const std::set<int>& producers) const {
    std::set<int> found = producers;
    const Size elements = product(own.rows ? own.rows->shape : own.orders.begin()->first);
    for (const NodeId id : own.reads) {
      const bool isLarge = product(fused_[id].type.shape) == elements || own.hasUpdate;
      if (isLarge && !readers_[id].empty()) found.insert(readers_[id].back());
    }
    if (own.rows && !groups_.empty() && groups_.back().rows == own.rows) found.insert(std::ssize(groups_) - 1);
    std::vector<int> partners(found.begin(), found.end());
    const auto isFar = [&](int number) { return next_ - groups_[number].position > kFarthestMove; };
    // Such as batch norm's running statistics, which come last in the graph.
    const bool isVector = fused_.device.simt && !own.rows && elements.isConstant() && elements.constant() <= kShortRow;
    std::erase_if(partners, [&](int number) { return isFar(number) && !(isVector && groups_[number].rows); });
    std::ranges::sort(partners, std::greater(), [&](int number) { return groups_[number].position; });
    // A value for each row belongs with the reduction that it comes from, since that row's next one may need it.
    std::ranges::stable_partition(partners, [&](int number) {
      const std::optional<Rows>& rows = groups_[number].rows;
      return !fused_.device.simt && !own.rows && producers.contains(number) && rows &&
             own.orders.contains(rows->reduced());
    });
    // After those come the groups that it would only save a launch to join.
    if (!own.isSmall && !(own.rows && own.rows->areColumns)) return partners;
    const auto count = static_cast<int>(groups_.size());
    for (int number = count - 1; number >= std::max(count - kFarthestSmallMove, 0); --number) {
      const Candidate& group = groups_[number];
      if (own.isSmall ? group.isSmall : group.rows == own.rows && !isFar(number)) partners.push_back(number);
    }
    return partners;
  }

  static void merge(Candidate& group, Candidate own) {
    group.roots.insert(group.roots.end(), own.roots.begin(), own.roots.end());
    std::ranges::sort(group.roots);
    group.hasUpdate = group.hasUpdate || own.hasUpdate;
    group.hasContraction = group.hasContraction || own.hasContraction;
    group.isSmall = group.isSmall && own.isSmall;
    group.hasComposite = group.hasComposite || own.hasComposite;
    group.operators += own.operators;
    if (own.rows) group.rows = own.rows;
    group.reducedTypes.merge(own.reducedTypes);
    group.orders.merge(own.orders);
    group.offsets.merge(own.offsets);
    group.reads.merge(own.reads);
  }

  // Moves an elementwise group down into the only one that follows it.
  void absorb(int number, int earlier) {
    Candidate& group = groups_[number];
    Candidate& other = groups_[earlier];
    const bool isElementwise = other.isElementwise() && !group.hasContraction;
    const auto overwrites = [&](NodeId id) { return fused_.overwritten[id] != kNoNode && !isWriter(fused_[id]); };
    const auto isAligned = [&](NodeId root) { return readsAligned(earlier, root, std::nullopt); };
    if (other.followers != std::set{number} || !isElementwise || group.rows || !fitOneKernel(group, other)) return;
    if (std::ranges::any_of(other.roots, overwrites) || std::ranges::any_of(group.roots, overwrites)) return;
    const auto isBaseOfUpdate = [&](NodeId root) {
      if (!isWriter(fused_[root])) return false;
      const NodeId base = fused_[root].operands.front();
      const auto isOthers = [&](NodeId id) { return groupOf_[id] == earlier; };
      return std::ranges::count(readers_[base], earlier) > 0 || std::ranges::any_of(fused_.sourcesOf(base), isOthers);
    };
    if (std::ranges::any_of(group.roots, isBaseOfUpdate) || !std::ranges::all_of(group.roots, isAligned)) return;
    Candidate moved = std::exchange(other, {.position = other.position, .isClosed = true});
    for (const NodeId id : moved.roots) groupOf_[id] = number;
    for (const NodeId id : moved.reads) std::ranges::replace(readers_[id], earlier, number);
    for (const NodeId id : moved.reads) {
      if (groupOf_[id] == kNoNode || groupOf_[id] == number) continue;
      groups_[groupOf_[id]].followers.erase(earlier);
      groups_[groupOf_[id]].followers.insert(number);
    }
    merge(group, std::move(moved));
  }

  // Once a group has all the readers of another, that one can join it. So can those that it follows in turn.
  void absorbProducers(int number) {
    for (size_t count = 0; count != groups_[number].roots.size();) {
      count = groups_[number].roots.size();
      for (const NodeId id : std::set(groups_[number].reads)) {
        const int earlier = groupOf_[id];
        if (earlier != kNoNode && earlier != number && next_ - groups_[earlier].position <= kFarthestMove)
          absorb(number, earlier);
      }
    }
  }

  void place(NodeId root) {
    Candidate own = describe(root);
    std::set<NodeId> reads = own.reads;
    if (isWriter(fused_[root])) reads.merge(fused_.sourcesOf(fused_[root].operands.front()));
    std::set<int> before;
    for (const NodeId id : reads) {
      if (groupOf_[id] != kNoNode) before.insert(groupOf_[id]);
    }
    std::vector<int> partners = partnersOf(own, before);
    if (const NodeId base = fused_.overwritten[root]; base != kNoNode) {
      before.insert(readers_[base].begin(), readers_[base].end());
      std::erase_if(partners, [&](int number) { return std::ranges::count(readers_[base], number) > 0; });
    }

    // Either the root moves up to the group, or the group moves down to the root.
    const auto canMoveUp = [&](int number) {
      const auto isLater = [&](int other) { return groups_[other].position > groups_[number].position; };
      return groups_[number].position > lastCheck_ && std::ranges::none_of(before, isLater);
    };
    const auto partner = std::ranges::find_if(partners, [&](int number) {
      return (canMoveUp(number) || groups_[number].followers.empty()) && canShareKernel(number, own);
    });
    const int number = partner == partners.end() ? static_cast<int>(groups_.size()) : *partner;
    if (partner == partners.end()) {
      groups_.push_back(std::move(own));
      ++next_;
    } else {
      if (!canMoveUp(number)) groups_[number].position = next_++;
      merge(groups_[number], std::move(own));
    }
    groupOf_[root] = number;
    for (const NodeId id : reads) readers_[id].push_back(number);
    before.erase(number);
    for (const int other : before) groups_[other].followers.insert(number);
    absorbProducers(number);
  }

  const FusedGraph& fused_;
  std::vector<Candidate> groups_;
  std::vector<int> groupOf_;
  std::vector<std::vector<int>> readers_;  // The groups that read each node.
  std::vector<std::set<NodeId>> users_;    // The roots that do.
  int next_ = 0;                           // The position after all groups.
  int lastCheck_ = -1;
};

}  // namespace

std::vector<Group> groupRoots(const FusedGraph& fused) { return Grouping(fused).run(); }

}  // namespace sol::ir
