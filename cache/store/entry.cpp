#include "cache/store/entry.h"

#include <atomic>
#include <chrono>

#include "sdk/wire.h"

namespace sol::cache {
namespace {

void writeFields(capnp::List<wire::Field>::Builder out, const Fields& fields) {
  for (unsigned i = 0; i < fields.size(); ++i) {
    // With explicit lengths, because the key is rebuilt from them. A C string would end at its first zero byte.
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

const Owner* Entry::owner(Scope scope) const {
  const Owner* found = nullptr;
  for (const Owner& each : owners) {
    if (scope ? each.user == *scope : found == nullptr || each.used > found->used) found = &each;
  }
  return found;
}

std::string toBytes(const Entry& entry) {
  return encode<wire::Usage>([&](auto out) {
    out.setBytes(entry.bytes);
    out.setMade(entry.made);
    auto owners = out.initOwners(entry.owners.size());
    for (unsigned i = 0; i < owners.size(); ++i) {
      owners[i].setUser(entry.owners[i].user);
      owners[i].setUsed(entry.owners[i].used);
      owners[i].setName(entry.owners[i].label.name);
      owners[i].setMiss(entry.owners[i].label.miss);
    }
    writeFields(out.initFields(entry.fields.size()), entry.fields);
    out.setSketch(entry.sketch);
    out.setSeconds(entry.seconds);
  });
}

Entry readEntry(std::string_view id, std::string_view bytes) {
  const Decoded<wire::Usage> in(bytes);
  Entry entry{std::string(id), in->getBytes(),  in->getMade(), {}, readFields(in->getFields()),
              in->getSketch(), in->getSeconds()};
  for (const auto owner : in->getOwners()) {
    entry.owners.push_back({owner.getUser(), owner.getUsed(), {owner.getName(), owner.getMiss()}});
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
