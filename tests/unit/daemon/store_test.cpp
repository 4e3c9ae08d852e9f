#include "cache/store/store.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <rocksdb/db.h>
#include <unistd.h>

#include <fstream>
#include <random>

#include "cache/store/siblings.h"
#include "cache/transfer/transfer.h"
#include "sdk/schemas/plan.capnp.h"
#include "sdk/wire.h"
#include "support/crypto/digest.h"
#include "support/os/descriptor.h"
#include "tests/unit/failure.h"

namespace sol::cache {
namespace {

namespace fs = std::filesystem;

Target target() { return {"x86", "avx2", "some CPU", 2, 1, "build"}; }

constexpr User kAnn = 1;
constexpr User kBen = 2;

std::string valueIn(Store& store, const Key& key, User user = kOwner) {
  const std::optional<Hit> hit = store.get(key, user);
  return hit ? hit->value : "a miss";
}

Key numbered(int number) { return networkKey(digest(std::to_string(number))); }

class StoreTest : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(root); }
  fs::path database() const { return databasesIn(folder).at(0); }

  fs::path root = fs::temp_directory_path() / fmt::format("sol-store-test-{}", getpid());
  fs::path folder = root / "sol-host-00000000";
  Key key = networkKey("abc");
};

TEST(Key, EveryFieldCountsAndFieldsDoNotRunTogether) {
  EXPECT_NE(Key(Kind::Plan, {{"a", "12"}, {"b", "3"}}).hash(), Key(Kind::Plan, {{"a", "1"}, {"b", "23"}}).hash());
  EXPECT_NE(Key(Kind::Plan, {}).hash(), Key(Kind::Kernel, {}).hash());
  Target upgraded = target();
  upgraded.compilerBuild = "newer";
  EXPECT_NE(planKey("n", target(), "").hash(), planKey("n", upgraded, "").hash());
  EXPECT_NE(kernelKey("k", "", target()).hash(), kernelKey("k", "", upgraded).hash());
  EXPECT_EQ(tuningKey("p", target()).hash(), tuningKey("p", upgraded).hash());
  upgraded.threads = 3;
  EXPECT_NE(tuningKey("p", target()).hash(), tuningKey("p", upgraded).hash());
}

// Tuning records outlive an upgrade only while this stays as it is.
TEST(Key, TheHashOfATuningKeyIsPinned) {
  EXPECT_EQ(tuningKey("p", target()).hash(), "c2b5472292d48ddcff641f97bd88619778b428b137f13bde67a1771b41198f17");
}

TEST_F(StoreTest, KeepsValuesAndEachUsersLabelUntilCleared) {
  const std::string value("a\nb\0c", 5);
  EXPECT_TRUE(Store(folder).put(key, value, kAnn, {.label = {"my\nmodel", "why"}}));
  Store store(folder);
  EXPECT_EQ(store.get(key, kBen, {"his"}).value_or(Hit()).label.name, "his");
  EXPECT_EQ(store.get(key, kAnn, {"other"}).value_or(Hit()).label.name, "my\nmodel");
  EXPECT_EQ(valueIn(store, key), value);
  EXPECT_EQ(store.clear(std::nullopt).entries, 1U);
  EXPECT_EQ(valueIn(store, key), "a miss");
  EXPECT_TRUE(store.usageIndex().usages().empty());
}

TEST_F(StoreTest, AUserWhoClearsMakesTheirOwnAndChangesNobodyElses) {
  Store store(folder);
  store.put(key, "first", kAnn);
  EXPECT_EQ(valueIn(store, key, kBen), "first");
  store.put(key, "second", kAnn);
  store.clear(kAnn);
  EXPECT_EQ(valueIn(store, key, kAnn), "a miss");
  store.put(key, "third", kAnn);
  EXPECT_EQ(valueIn(store, key, kAnn), "third");
  EXPECT_EQ(store.read(key.id(), kAnn).value_or(Record()).value, "third");
  EXPECT_EQ(valueIn(store, key, kBen), "first");
  store.clear(kAnn);
  store.put(key, "first", kAnn);
  EXPECT_EQ(store.usageIndex().usage(std::nullopt).entries, 1U);
}

TEST_F(StoreTest, TheLeastRecentlyUsedGoFirstAndTuningRecordsLast) {
  Store store(folder, {50'000});
  const std::string value(9000, 'x');
  store.put(tuningKey("p", target()), "winner", kAnn);
  for (int i = 0; i < 5; ++i) store.put(numbered(i), value, kAnn);
  store.get(numbered(0), kAnn);
  store.get(numbered(1), kBen);
  store.put(numbered(5), value, kAnn);
  std::string kept;
  for (int i = 0; i < 6; ++i) kept += store.read(numbered(i).id(), std::nullopt) ? std::to_string(i) : "";
  EXPECT_EQ(kept, "0145");
  EXPECT_EQ(valueIn(store, tuningKey("p", target())), "winner");
  EXPECT_FALSE(store.put(key, std::string(50'000, 'x'), kAnn));
}

TEST_F(StoreTest, RandomUseKeepsToTheQuotaAndTheSumsRight) {
  const Quota quota{60'000, 25'000};
  Store store(folder, quota);
  std::minstd_rand random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int step = 0; step < 1500; ++step) {
    const User user = random() % 4;
    const int number = static_cast<int>(random() % 40);
    const std::string value(100 * number + 1, 'x');
    if (random() % 50 == 0) store.clear(user);
    const std::string found = valueIn(store, numbered(number), user);
    ASSERT_TRUE(found == value || (found == "a miss" && store.put(numbered(number), value, user)));
    store.tend();
    ASSERT_LE(store.usageIndex().usage(user).bytes, quota.perUser);
    ASSERT_LE(store.usageIndex().usage(std::nullopt).bytes, quota.total);
  }
  const auto sums = [&] {
    std::vector<uint64_t> all;
    for (const auto& [scope, usage] : store.usageIndex().usages()) all.insert(all.end(), {usage.entries, usage.bytes});
    return all;
  };
  const std::vector<uint64_t> running = sums();
  store.usageIndex().recount();
  EXPECT_EQ(running, sums());
  EXPECT_EQ(store.verify(std::nullopt).damaged, 0U);
}

TEST_F(StoreTest, AnAlteredOrMisfiledValueIsAMiss) {
  const Key other = networkKey("other");
  for (const Key& each : {key, other, numbered(0)}) Store(folder).put(each, "value", kOwner);
  {
    const auto db = openDatabase(database(), Access::Write);
    std::string record;
    ASSERT_TRUE(db->Get({}, "E" + key.id(), &record).ok());
    ASSERT_TRUE(db->Put({}, "E" + other.id(), record).ok());
    record.back() = '!';
    ASSERT_TRUE(db->Put({}, "E" + key.id(), record).ok());
  }
  Store store(folder);
  EXPECT_EQ(valueIn(store, key), "a miss");
  EXPECT_EQ(valueIn(store, other), "a miss");
  const Verdict verdict = store.verify(kOwner);
  EXPECT_EQ(std::pair(verdict.whole, verdict.damaged), std::pair(1UL, 2UL));
  EXPECT_EQ(store.usageIndex().usage(kOwner).entries, 1U);
}

TEST_F(StoreTest, ADamagedBlockCostsItsOwnEntriesOnly) {
  constexpr int kEntries = 300;
  {
    Store store(folder);
    for (int i = 0; i < kEntries; ++i) store.put(numbered(i), numbered(i).hash(), kOwner);
  }
  ASSERT_TRUE(Store(folder).database().exists());  // Opening it moves the log into a table.
  for (const auto& file : fs::directory_iterator(database())) {
    if (file.path().extension() != ".sst") continue;
    std::fstream table(file.path());
    for (const int tenths : {0, 2, 8}) table.seekp(static_cast<int>(file.file_size()) * tenths / 10) << "damage";
  }
  Store store(folder);
  store.verify(std::nullopt);
  store.tend();
  int hits = 0;
  for (int i = 0; i < kEntries; ++i) hits += valueIn(store, numbered(i)) == numbered(i).hash() ? 1 : 0;
  EXPECT_GT(hits, kEntries * 3 / 4);
  EXPECT_LT(hits, kEntries);
  EXPECT_EQ(store.usageIndex().usage(std::nullopt).entries, hits);
  EXPECT_TRUE(store.put(key, "again", kOwner) && store.database().durable());
}

TEST_F(StoreTest, ADamagedIndexIsMadeAgain) {
  Store(folder).put(key, "value", kOwner);
  std::ofstream(database() / "CURRENT") << "nonsense";
  Store store(folder);
  EXPECT_EQ(valueIn(store, key), "value");
}

// While it lasts, reading this process's open tables gives an error.
class FailingDisk {
 public:
  FailingDisk() {
    const Descriptor unreadable(open("/", O_RDONLY));
    for (const auto& link : fs::directory_iterator("/proc/self/fd")) {
      std::error_code ignored;
      if (fs::read_symlink(link, ignored).extension() != ".sst") continue;
      const int table = std::stoi(link.path().filename());
      tables_.emplace(table, Descriptor());
    }
    for (auto& [table, original] : tables_) {
      original = Descriptor(dup(table));
      dup2(unreadable.get(), table);
    }
  }
  FailingDisk(const FailingDisk&) = delete;
  FailingDisk& operator=(const FailingDisk&) = delete;
  ~FailingDisk() {
    for (const auto& [table, original] : tables_) dup2(original.get(), table);
  }

 private:
  std::map<int, Descriptor> tables_;
};

TEST_F(StoreTest, APassingReadErrorCostsNoEntry) {
  constexpr int kEntries = 300;
  {
    Store store(folder);
    for (int i = 0; i < kEntries; ++i) store.put(numbered(i), numbered(i).hash(), kOwner);
  }
  Store store(folder);
  {
    const FailingDisk failing;
    EXPECT_TRUE(failureOf([&] { store.get(numbered(7), kOwner); }).starts_with("cannot read the store: IO error"));
    EXPECT_TRUE(failureOf([&] { store.verify(std::nullopt); }).starts_with("cannot read the store: IO error"));
    EXPECT_FALSE(store.tend());
  }
  EXPECT_EQ(store.verify(std::nullopt).whole, kEntries);
}

TEST_F(StoreTest, AFileThatCannotBeReadAtTheStartCostsNoEntry) {
  Store(folder).put(key, "in a table", kOwner);
  for (const char* const kind : {".log", ".sst", "MANIFEST"}) {
    Store(folder).put(numbered(0), kind, kOwner);
    const fs::path path = database();
    for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(path), {})) {
      if (file.filename().string().find(kind) == std::string::npos) continue;
      fs::rename(file, root / "aside");
      fs::create_symlink(file, file);  // Whoever opens it meets a loop.
      EXPECT_TRUE(failureOf([&] { Store store(folder); }).starts_with("cannot open the store")) << file;
      fs::rename(root / "aside", file);
      break;
    }
    Store store(folder);
    EXPECT_EQ(valueIn(store, key), "in a table");
    EXPECT_EQ(valueIn(store, numbered(0)), kind);
  }
}

TEST_F(StoreTest, ADatabaseThatIsRefusedForAnUnknownCauseIsLeftAsItIs) {
  Store(folder).put(key, "value", kOwner);
  const fs::path path = database();
  {
    const auto db = openDatabase(path, Access::Write);
    rocksdb::ColumnFamilyHandle* family = nullptr;
    ASSERT_TRUE(db->CreateColumnFamily({}, "unknown", &family).ok());
    ASSERT_TRUE(db->DestroyColumnFamilyHandle(family).ok());
  }
  EXPECT_TRUE(failureOf([&] { Store store(folder); }).starts_with("cannot open the store: Invalid argument"));
  std::string record;
  EXPECT_TRUE(openDatabase(path, Access::Read)->Get({}, "E" + key.id(), &record).ok());
}

TEST_F(StoreTest, ANewerFormatIsRefusedUntouched) {
  fs::create_directories(folder / "db-v3-0123");
  EXPECT_EQ(
      failureOf([&] { Store store(folder); }),
      "the store " + folder.string() + " has format 3, and this release reads 2: upgrade SOL, or use another folder");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder), {}), 1);
}

TEST_F(StoreTest, NoticesThatItWasDeleted) {
  Store store(folder);
  EXPECT_TRUE(store.database().exists());
  fs::remove_all(folder);
  store.tend();
  EXPECT_FALSE(store.database().exists());
  EXPECT_FALSE(fs::exists(folder));
}

TEST_F(StoreTest, AnExportTakesSeveralBatches) {
  Store from(folder);
  Store to(root / "other");
  for (int i = 0; i < 30; ++i) from.put(numbered(i), std::string(100'000, 'x'), i < 25 ? kAnn : kBen);
  int batches = 0;
  for (Batch batch = exportBatch(from, kAnn, ""); batch.count > 0;
       batch = exportBatch(from, kAnn, batch.last), ++batches) {
    EXPECT_EQ(importBatch(to, batch.entries).added, batch.count);
  }
  EXPECT_EQ(batches, 3);
  EXPECT_EQ(to.usageIndex().usage(kOwner).bytes, from.usageIndex().usage(kAnn).bytes);
}

TEST_F(StoreTest, AnImportRefusesJsonThatCouldNotBeShown) {
  const auto imports = [&](const Key& each, const std::string& value) {
    Store from(folder);
    Store to(root / "other");
    from.clear(std::nullopt);
    from.put(each, value, kOwner);
    return failureOf([&] { importBatch(to, exportBatch(from, std::nullopt, "").entries); });
  };
  const std::string whole = R"({"winner": "a", "kernels": [{}]})";
  const std::string deep =
      R"({"winner": "a", "kernels": )" + std::string(100'000, '[') + std::string(100'000, ']') + "}";
  for (const std::string& json : {whole, deep, std::string("{*"), std::string("[1]")}) {
    const std::string plan = encode<wire::Executable>([&](auto out) { out.setNotes(json); });
    const char* outcome = json == whole ? "no failure" : "entry 0 of the batch is malformed";
    EXPECT_EQ(imports(planKey(digest("network"), target(), ""), plan), outcome) << json.substr(0, 40);
    EXPECT_EQ(imports(tuningKey("problem", target()), json), outcome) << json.substr(0, 40);
  }
}

TEST_F(StoreTest, OnlyAReplacementChangesAnotherUsersHit) {
  Store store(folder);
  const Key plan = planKey(digest("network"), target(), "");
  const Key kernel = kernelKey(digest("kernel"), "tuned", target());
  store.put(plan, "plain", 1);
  ASSERT_TRUE(store.get(plan, 2));
  const auto seenBy = [&](User user) { return store.get(plan, user).value_or(Hit()).value; };
  store.put(plan, "other", 1);
  EXPECT_EQ(seenBy(2), "plain");
  store.put(kernel, "code", 1);
  store.put(plan, "tuned", 1, {.parts = {kernel.id()}, .replaces = true});
  store.clear(1);
  EXPECT_EQ(seenBy(2), "tuned");
  EXPECT_TRUE(store.read(kernel.id(), 2));
}

// Here the longer record is the better one.
void tend(Store& store, const fs::path& folder) {
  tendSiblings(store, folder,
               [](std::string_view arrival, std::string_view known) { return arrival.size() > known.size(); });
}

void leaveForAMonth(const fs::path& store) {
  for (const auto& file : fs::recursive_directory_iterator(store))
    fs::last_write_time(file, fs::file_time_type::clock::now() - std::chrono::days(31));
}

TEST_F(StoreTest, ANewStoreTakesOverTheBestTuningRecordsOfEveryBuildAndHost) {
  const Key record = tuningKey("p", target());
  const Key older(Kind::Tuning, {{"problem", "q"}});
  Store(folder).put(older, "old winner", kOwner);
  Store(root / "sol-host-22222222").put(record, "good", kOwner);
  Store running(root / "sol-other-host-22222222");
  running.put(record, "better", kOwner);
  running.put(key, "value", kOwner);
  Store(root / "sol-host-33333333").put(record, "poor", kOwner);
  const fs::path newer = root / "sol-host-11111111";
  Store store(newer);
  tend(store, newer);
  EXPECT_EQ(valueIn(store, record), "better");
  EXPECT_EQ(valueIn(store, older), "old winner");
  EXPECT_EQ(valueIn(store, key), "a miss");
}

TEST_F(StoreTest, AnAbandonedStoreGoesOnlyOnceItsRecordsAreTakenOver) {
  const Key record = tuningKey("p", target());
  const fs::path own = root / "sol-host-11111111";
  const fs::path elsewhere = root / "sol-other-00000000";
  for (const fs::path& each : {own, elsewhere}) Store(each).put(key, "value", kOwner);
  Store(folder).put(record, std::string(50'000, 'x'), kOwner);
  for (const fs::path& each : {folder, elsewhere}) leaveForAMonth(each);
  {
    Store tooSmall(own, {.total = 40'000});
    tend(tooSmall, own);
    ASSERT_TRUE(fs::exists(folder));
  }
  Store store(own);
  tend(store, own);
  EXPECT_EQ(valueIn(store, record).size(), 50'000U);
  EXPECT_FALSE(fs::exists(folder));
  EXPECT_TRUE(fs::exists(elsewhere));
}

}  // namespace
}  // namespace sol::cache
