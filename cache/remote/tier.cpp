#include "cache/remote/tier.h"

#include <algorithm>
#include <utility>

#include "support/crypto/digest.h"

namespace sol::cache {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::string_view kEntries = "entry";
// A firewall may forget a quiet connection, which would then cost a whole timeout.
constexpr double kIdleSeconds = 30;
constexpr size_t kMostWarnings = 64;

Deadline after(double seconds) {
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

}  // namespace

std::string Slot::name(std::string_view space) const {
  return fmt::format("sol:1:{}:{}{}", space, id, tunedOn.empty() ? "" : ":" + digest(tunedOn).substr(0, 16));
}

void RemoteTier::complain(const std::string& cause, std::string& trouble) {
  if (trouble.empty()) trouble = cause;
  const std::scoped_lock lock(mutex_);
  ++status_.errors;
  status_.problem = cause;
  if (warned_.size() < kMostWarnings && warned_.insert(cause).second) warn_(cause);
}

std::vector<Link::Answer> RemoteTier::roundTrip(const std::vector<Link::Command>& commands) {
  const Deadline deadline = after(settings_.timeoutSeconds);
  std::unique_lock lock(mutex_);
  std::optional<Link> link = std::exchange(idle_, std::nullopt);
  if (Clock::now() > idleUntil_) link.reset();
  lock.unlock();
  std::vector<Link::Answer> answers;
  try {
    if (link) answers = link->exchange(commands, deadline);
  } catch (const TimedOut&) {
    throw;
  } catch (const Error&) {  // The server may only have been restarted.
    link.reset();
  }
  if (!link) answers = link.emplace(settings_.address, deadline).exchange(commands, deadline);
  lock.lock();
  idle_ = std::move(link);
  idleUntil_ = after(kIdleSeconds);
  if (!std::exchange(outage_, "").empty()) {
    warned_.clear();
    status_.problem.clear();
  }
  return answers;
}

std::optional<std::vector<Link::Answer>> RemoteTier::ask(const std::vector<Link::Command>& commands,
                                                         std::string& trouble, bool insists) {
  if (const std::scoped_lock lock(mutex_); !outage_.empty() && !insists) {
    if (Clock::now() < outageUntil_) {
      if (trouble.empty()) trouble = outage_;
      return std::nullopt;
    }
    outageUntil_ = after(settings_.timeoutSeconds);  // Only this caller retries; others still skip it.
  }
  std::string cause;
  try {
    std::vector<Link::Answer> answers = roundTrip(commands);
    const auto refusal = std::ranges::find_if(answers, [](const Link::Answer& each) { return !each.error.empty(); });
    if (refusal == answers.end()) return answers;
    cause = meaningOf(refusal->error);
  } catch (...) {
    const std::scoped_lock lock(mutex_);
    // One outage has one cause, however its symptoms change.
    if (outage_.empty()) outage_ = currentError().what();
    outageUntil_ = after(settings_.retrySeconds);
    cause = outage_;
  }
  complain(cause, trouble);
  return std::nullopt;
}

std::string RemoteTier::probe() {
  const std::string name = Slot{"probe"}.name("lease");
  std::string trouble;
  ask({writes() ? Link::Command{"SET", name, "", "PX", "1"} : Link::Command{"GET", name}}, trouble, true);
  return trouble;
}

std::optional<ExportedEntry> RemoteTier::open(const Slot& slot, std::string_view bytes, std::string& trouble) {
  std::vector<ExportedEntry> exports;
  try {
    exports = unpack(bytes);
  } catch (...) {
    exports.clear();
  }
  std::string fault = exports.size() == 1 ? distrustOf(exports.front(), keyring_) : "is malformed";
  if (fault.empty() && (exports.front().key.id() != slot.id || exports.front().tunedOn != slot.tunedOn))
    fault = "is filed under another entry's key";
  if (fault.empty()) return std::move(exports.front());
  complain(fmt::format("an entry was refused, because it {}", fault), trouble);
  return std::nullopt;
}

std::vector<std::optional<ExportedEntry>> RemoteTier::fetch(const std::vector<Slot>& slots, std::string& trouble) {
  std::vector<std::optional<ExportedEntry>> found(slots.size());
  std::vector<Link::Command> commands;
  commands.reserve(slots.size());
  for (const Slot& slot : slots) commands.push_back({"GET", slot.name(kEntries)});
  const auto answers = commands.empty() ? std::nullopt : ask(commands, trouble);
  for (size_t i = 0; answers && i < slots.size(); ++i) {
    const std::optional<std::string>& bytes = (*answers)[i].value;
    if (bytes) found[i] = open(slots[i], *bytes, trouble);
    const std::scoped_lock lock(mutex_);
    uint64_t& count = found[i] ? status_.hits : bytes ? status_.refused : status_.misses;
    ++count;
    status_.bytesRead += bytes ? bytes->size() : 0;
  }
  return found;
}

bool RemoteTier::publish(const std::vector<ExportedEntry>& exports, std::string& trouble, bool insists) {
  std::vector<Link::Command> commands;
  uint64_t bytes = 0;
  for (const ExportedEntry& exported : exports) {
    commands.push_back(
        {"SET", Slot{exported.key.id(), exported.tunedOn}.name(kEntries), pack({&exported, 1}, keyring_)});
    bytes += commands.back().back().size();
  }
  if (!commands.empty() && !ask(commands, trouble, insists)) return false;
  const std::scoped_lock lock(mutex_);
  status_.published += commands.size();
  status_.bytesWritten += bytes;
  return true;
}

RemoteTier::Status RemoteTier::status() const {
  const std::scoped_lock lock(mutex_);
  return status_;
}

}  // namespace sol::cache
