#include "io/file/atomic_output.h"

#include "core/error.h"
#include "tests/support/files.h"

namespace cinch::test {
namespace {

TEST(AtomicOutput, AFileIsReplacedOnlyByACommit) {
  const Scratch scratch;
  io::write_atomically(scratch / "file", "old");
  io::AtomicFile(scratch / "file").write("abandoned");
  EXPECT_EQ(read_file(scratch / "file"), "old");
  EXPECT_EQ(io::list_folder(scratch / "").size(), 1U);

  const std::string large(1 << 20, 'x');
  io::AtomicFile file(scratch / "file");
  for (const std::string& part : {std::string("<"), large, std::string(">")}) file.write(part);
  file.commit();
  EXPECT_TRUE(read_file(scratch / "file") == "<" + large + ">");
}

TEST(AtomicOutput, ASecondWriterIsRefusedAndHarmsNothing) {
  const Scratch scratch;
  io::AtomicFile first(scratch / "file", io::Writers::First);
  first.write("first");
  first.sync();
  EXPECT_TRUE(refuses([&] { io::write_atomically(scratch / "file", "2", io::Writers::First); }, {"another process"}));
  first.commit();
  EXPECT_EQ(read_file(scratch / "file"), "first");
}

TEST(AtomicOutput, OfManyWritersTheLastWinsWhole) {
  const Scratch scratch;
  io::AtomicFile slow(scratch / "file", io::Writers::Many);
  slow.write("slow");
  slow.sync();
  io::write_atomically(scratch / "file", "a quick one", io::Writers::Many);
  slow.commit();
  EXPECT_EQ(read_file(scratch / "file"), "slow");
}

TEST(AtomicOutput, AFolderInARunTakesNothingOfAnInterruptedAttempt) {
  const Scratch scratch;
  const auto place = io::AtomicFolder::Place::InRun;
  io::write_atomically(io::AtomicFolder(scratch / "tokenizer", place).partial() / "stale.json", "");
  ASSERT_TRUE(io::is_present(scratch / "partial-tokenizer/stale.json"));
  io::AtomicFolder folder(scratch / "tokenizer", place);
  io::write_atomically(folder.partial() / "new.json", "");
  folder.commit();
  EXPECT_EQ(io::list_folder(scratch / "tokenizer"), std::vector{scratch / "tokenizer/new.json"});
}

TEST(AtomicOutput, AFolderNeverReplacesWhatHasAppeared) {
  const Scratch scratch;
  io::AtomicFolder folder(scratch / "model", io::AtomicFolder::Place::Anywhere);
  io::create_folder(scratch / "model");
  io::write_atomically(scratch / "model/mine.txt", "mine");
  EXPECT_THROW(folder.commit(), RunError);
  EXPECT_EQ(read_file(scratch / "model/mine.txt"), "mine");
}

}  // namespace
}  // namespace cinch::test
