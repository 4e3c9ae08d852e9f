#include "cache/store.h"

#include <gtest/gtest.h>
#include <rocksdb/db.h>
#include <unistd.h>

#include <fstream>

#include "tests/cpp/failure.h"

namespace sol::cache {
namespace {

namespace fs = std::filesystem;

Target target() { return {"x86", "avx2", "some CPU", 2, 1, "build"}; }

class StoreTest : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(root); }
  fs::path database() const { return *fs::directory_iterator(folder); }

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

TEST_F(StoreTest, KeepsValuesAndFieldsUntilCleared) {
  const std::string value("a\nb\0c", 5);
  EXPECT_TRUE(Store(folder).put(key, value, {{"name", "my\nmodel"}}));
  Store store(folder);
  EXPECT_EQ(store.get(key), value);
  Fields fields;
  store.forEach(Kind::Network, [&](const Entry& entry) { fields = entry.fields; });
  EXPECT_EQ(fields, (Fields{{"network", "abc"}, {"name", "my\nmodel"}}));
  store.clear();
  EXPECT_EQ(store.get(key), std::nullopt);
}

TEST_F(StoreTest, AnAlteredOrMisfiledValueIsAMiss) {
  const Key other = networkKey("other");
  Store(folder).put(key, "value");
  {
    rocksdb::DB* opened = nullptr;
    ASSERT_TRUE(rocksdb::DB::Open({}, database(), &opened).ok());
    const std::unique_ptr<rocksdb::DB> db(opened);
    std::string record;
    ASSERT_TRUE(db->Get({}, "n" + key.hash(), &record).ok());
    ASSERT_TRUE(db->Put({}, "n" + other.hash(), record).ok());
    record.back() = '!';
    ASSERT_TRUE(db->Put({}, "n" + key.hash(), record).ok());
  }
  const Store store(folder);
  EXPECT_EQ(store.get(key), std::nullopt);
  EXPECT_EQ(store.get(other), std::nullopt);
}

TEST_F(StoreTest, ADamagedDatabaseIsReplacedUnderANewName) {
  Store(folder).put(key, "value");
  const fs::path old = database();
  std::ofstream(old / "CURRENT") << "nonsense";
  Store store(folder);
  EXPECT_FALSE(fs::exists(old));
  EXPECT_TRUE(store.put(key, "again"));
  EXPECT_EQ(store.get(key), "again");
}

TEST_F(StoreTest, ANewerFormatIsRefusedUntouched) {
  fs::create_directories(folder / "db-v2-0123");
  EXPECT_EQ(
      failureOf([&] { Store store(folder); }),
      "the store " + folder.string() + " has format 2, and this release reads 1: upgrade SOL, or use another folder");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder), {}), 1);
}

TEST_F(StoreTest, NoticesThatItWasDeleted) {
  Store store(folder);
  EXPECT_TRUE(store.exists());
  fs::remove_all(folder);
  EXPECT_FALSE(store.exists());
  EXPECT_FALSE(store.put(key, "value"));
}

TEST_F(StoreTest, ANewBuildTakesOverTuningRecordsAndPrunesUnusedStores) {
  const Key record = tuningKey("p", target());
  {
    Store old(folder);
    old.put(record, "winner");
    old.put(key, "value");
  }
  const fs::path newer = root / "sol-host-11111111";
  Store store(newer);
  tendSiblings(store, newer, "sol-host-");
  EXPECT_EQ(store.get(record), "winner");
  EXPECT_EQ(store.get(key), std::nullopt);
  ASSERT_TRUE(fs::exists(folder));
  fs::last_write_time(database(), fs::file_time_type::clock::now() - std::chrono::days(31));
  tendSiblings(store, newer, "sol-host-");
  EXPECT_FALSE(fs::exists(folder));
}

}  // namespace
}  // namespace sol::cache
