#include "cache/entry.h"

#include <atomic>
#include <chrono>

#include "sdk/wire.h"

namespace sol::cache {
namespace {

void writeFields(capnp::List<wire::Field>::Builder out, const Fields& fields) {
  for (unsigned i = 0; i < fields.size(); ++i) {
    // Whole, because the key is made from them again. A bare string would end at its first zero byte.
    out[i].setLabel({fields[i].first.data(), fields[i].first.size()});
    out[i].setValue({fields[i].second.data(), fields[i].second.size()});
  }
}

Fields readFields(capnp::List<wire::Field>::Reader in) {
  Fields fields;
  for (const auto field : in) fields.emplace_back(viewOf(field.getLabel()), viewOf(field.getValue()));
  return fields;
}

}  // namespace

int64_t timestamp() {
  static std::atomic<int64_t> latest = 0;
  const int64_t now = std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
  int64_t before = latest;
  while (!latest.compare_exchange_weak(before, std::max(now, before + 1))) {
  }
  return std::max(now, before + 1);
}

const Holder* Entry::holder(Scope scope) const {
  const Holder* found = nullptr;
  for (const Holder& each : holders) {
    if (scope ? each.user == *scope : found == nullptr || each.used > found->used) found = &each;
  }
  return found;
}

std::string toBytes(const Entry& entry) {
  return encode<wire::Ledger>([&](auto out) {
    out.setBytes(entry.bytes);
    out.setMade(entry.made);
    auto holders = out.initHolders(entry.holders.size());
    for (unsigned i = 0; i < holders.size(); ++i) {
      holders[i].setUser(entry.holders[i].user);
      holders[i].setUsed(entry.holders[i].used);
      holders[i].setName(entry.holders[i].label.name);
      holders[i].setMiss(entry.holders[i].label.miss);
    }
    writeFields(out.initFields(entry.fields.size()), entry.fields);
    out.setSketch(entry.sketch);
    out.setSeconds(entry.seconds);
  });
}

Entry readEntry(std::string_view id, std::string_view bytes) {
  const Decoded<wire::Ledger> in(bytes);
  Entry entry{std::string(id), in->getBytes(),  in->getMade(), {}, readFields(in->getFields()),
              in->getSketch(), in->getSeconds()};
  for (const auto holder : in->getHolders()) {
    entry.holders.push_back({holder.getUser(), holder.getUsed(), {holder.getName(), holder.getMiss()}});
  }
  return entry;
}

void writeRecord(wire::Record::Builder out, const Record& record) {
  writeFields(out.initFields(record.fields.size()), record.fields);
  out.setValue(dataOf(record.value));
  fillList(out.initParts(record.parts.size()), record.parts);
  if (!record.recipe.empty()) out.setRecipe(dataOf(record.recipe));
}

Record readRecord(wire::Record::Reader in) {
  return {readFields(in.getFields()), std::string(viewOf(in.getValue())), vectorOf<std::string>(in.getParts()),
          std::string(viewOf(in.getRecipe()))};
}

}  // namespace sol::cache
