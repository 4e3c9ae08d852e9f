#include "client/remote/remote.h"

#include <sstream>

#include "client/remote/runtime_files.h"
#include "runtime/host/runtimes.h"
#include "runtime/runner/runner.h"
#include "sdk/schemas/device.capnp.h"
#include "sdk/wire.h"
#include "support/text/text.h"

namespace sol::client {
namespace {

constexpr size_t kMostUnsentBytes = 1U << 16U;
constexpr size_t kLongestText = 1U << 20U;
constexpr size_t kLongestModel = 200;
constexpr uint64_t kMostCores = 4096;

struct Remotes {
  static Remotes& get() {
    static auto* const own = new Remotes;
    return *own;
  }

  std::mutex mutex;
  std::vector<std::unique_ptr<Remote>> all;
};

std::string runtimeOf(const std::string& device) {
  if (isProcessor(device)) return SOL_HOST_RUNTIME;
  if (device.empty() || device.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") != std::string::npos)
    fail(SOL_INVALID, "\"{}\" is not a device's name; a remote GPU is known by that alone",
         printable(clipped(device, 64)));
  return device;
}

}  // namespace

Remote& Remote::reach(const Choice& choice, const Waiting& waiting) {
  Remotes& remotes = Remotes::get();
  std::unique_lock lock(remotes.mutex);
  for (const auto& each : remotes.all) {
    if (each->choice_ == choice && each->isAlive()) return *each;
  }
  lock.unlock();
  std::unique_ptr<Remote> made(new Remote(choice, waiting));
  lock.lock();
  made->number_ = remotes.all.size();
  return *remotes.all.emplace_back(std::move(made));
}

Remote& Remote::numbered(uint32_t number) {
  Remotes& remotes = Remotes::get();
  const std::scoped_lock lock(remotes.mutex);
  return *remotes.all.at(number);
}

Remote::Remote(const Choice& choice, const Waiting& waiting)
    : choice_(choice), launched_(launchRunner(choice.via, runtimeOf(choice.device), waiting)) {
  try {
    enqueue(SOL_ORDER_START, {}, runtimeOf(choice.device), true);
    const auto [cores, bytes] = awaitAnswer();
    cores_ = std::clamp<uint64_t>(cores, 1, kMostCores);
    if (isProcessor(choice.device)) {
      identifyProcessor(readText(bytes));
    } else {
      identifyDevice(readText(bytes));
    }
  } catch (...) {
    const Error error = currentError();
    fail(error.status(), "the remote {} cannot run: {}", choice.device, error.what());
  }
  model_ = clipped(printable(model_), kLongestModel);
}

void Remote::identifyProcessor(const std::string& lines) {
  std::istringstream text(lines);
  std::string family;
  std::string architecture;
  std::getline(std::getline(std::getline(text, family), architecture), model_);
  const size_t colon = choice_.device.find(':');
  if (const std::string asked = choice_.device.substr(0, colon); asked != "cpu" && asked != family)
    fail(SOL_UNAVAILABLE, "that machine is {}", printable(clipped(family, 40)));
  if (choice_.index != 0) fail(SOL_UNAVAILABLE, "there is no {} device {}", choice_.device, choice_.index);
  target_ = family + (colon == std::string::npos ? ":" + architecture : choice_.device.substr(colon));
  threads_ = choice_.threads > 0 ? choice_.threads : cores_;
}

void Remote::identifyDevice(const std::string& survey) {
  const Decoded<wire::Description> description(survey);
  const auto devices = description->getDevices();
  if (choice_.index >= devices.size()) fail(SOL_UNAVAILABLE, "there is no {} device {}", choice_.device, choice_.index);
  const auto device = devices[choice_.index];
  if (device.getUnavailable().size() > 0) throw Error(SOL_UNAVAILABLE, printable(viewOf(device.getUnavailable())));
  target_ = fmt::format("{}:{}", choice_.device, viewOf(device.getArchitecture()));
  model_ = device.getModel();
  extensions_ = device.getExtensions();
  textureExtents_ = {device.getTextureWidth(), device.getTextureHeight()};
}

void Remote::describe(wire::Remote::Builder out) const {
  out.setModel(model_);
  out.setExtensions(extensions_);
  out.setTextureWidth(textureExtents_[0]);
  out.setTextureHeight(textureExtents_[1]);
}

// A connection that another thread is using is assumed to be alive.
bool Remote::isAlive() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  return !lock || launched_.command->isAlive();
}

void Remote::enqueue(uint64_t kind, Arguments arguments, std::string_view payload, bool flushes) {
  const SolOrder order{kind, {arguments[0], arguments[1], arguments[2], arguments[3]}, payload.size()};
  unsent_.append(reinterpret_cast<const char*>(&order), sizeof order);
  if (payload.size() < kMostUnsentBytes) unsent_ += std::exchange(payload, {});
  if (!flushes && payload.empty() && unsent_.size() < kMostUnsentBytes) return;
  launched_.command->write(std::exchange(unsent_, {}));
  launched_.command->write(payload);
}

std::string Remote::readText(uint64_t bytes) {
  if (bytes > kLongestText) launched_.command->abandon("its answer is malformed");
  std::string text(bytes, '\0');
  launched_.command->read(text);
  return text;
}

std::pair<uint64_t, uint64_t> Remote::awaitAnswer() {
  SolAnswer answer{SOL_ANSWER_ALIVE};
  while (answer.status == SOL_ANSWER_ALIVE) launched_.command->read({reinterpret_cast<char*>(&answer), sizeof answer});
  if (answer.status > SOL_INTERNAL) launched_.command->abandon("its answer is malformed");
  if (answer.status != SOL_OK)
    throw Error(static_cast<SolStatus>(answer.status), printable(clipped(readText(answer.bytes), 2048)));
  return {answer.value, answer.bytes};
}

void Remote::tell(uint64_t kind, Arguments arguments, std::string_view payload) {
  const std::scoped_lock lock(mutex_);
  enqueue(kind, arguments, payload, false);
}

uint64_t Remote::ask(uint64_t kind, Arguments arguments, std::string_view payload, std::span<char> room) {
  const std::scoped_lock lock(mutex_);
  enqueue(kind, arguments, payload, true);
  const auto [value, bytes] = awaitAnswer();
  if (bytes != room.size()) launched_.command->abandon("its answer is malformed");
  launched_.command->read(room);
  return value;
}

}  // namespace sol::client
