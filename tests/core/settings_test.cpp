#include "train/setup/settings.h"

#include "core/random.h"
#include "core/text.h"
#include "tests/support/runs.h"

namespace cinch::test {
namespace {

constexpr const char* kModel = "model: {vocab: 10, width: 8, layers: 2, heads: 2}\n";

train::RunSettings read(const SettingsNode& tree) { return train::RunSettings::read(tree, 1, train::Purpose::Plan); }

train::RunSettings read(const std::string& yaml, const Overrides& overrides = {}) {
  SettingsNode tree = parse_settings(yaml, "run.yaml");
  apply_overrides(tree, overrides);
  return read(tree);
}

testing::AssertionResult refuses_yaml(const std::string& rest, const std::vector<std::string>& parts) {
  return refuses([&] { read(kModel + rest); }, parts);
}

TEST(Settings, ScientificNotationIsANumber) {
  for (const std::string rate : {"1e-4", "1.0e-4", "0.0001", "1E-04", "+.0001"}) {
    EXPECT_EQ(read(kModel + ("optimizer: {lr: " + rate + "}")).schedule.peak, 1e-4) << rate;
  }
  EXPECT_EQ(read(kModel, {"train.steps=2e4"}).loop.steps, 20000);
  EXPECT_EQ(read(kModel, {"train.steps=25_000"}).loop.steps, 25000);
  for (const std::string rate : {"1e-4x", "0,001", "nan", "inf", "-1", "[1]", "1e999"}) {
    EXPECT_TRUE(refuses_yaml("optimizer:\n  lr: " + rate, {"run.yaml:3", "optimizer.lr", rate}));
  }
  EXPECT_TRUE(refuses_yaml("train: {steps: 1.5}", {"train.steps", "whole number"}));
}

TEST(Settings, UnknownKeysNameTheirLineAndTheNearestKey) {
  EXPECT_TRUE(refuses_yaml("optimizer:\n  weight_decya: 0", {"run.yaml:3", "weight_decya", "optimizer.weight_decay"}));
  EXPECT_TRUE(refuses_yaml("train:\n  lr: 0.1", {"run.yaml:3", "train.lr", "optimizer.lr"}));
  EXPECT_TRUE(refuses_yaml("optimiser: {lr: 1}", {"run.yaml:2", "did you mean optimizer?"}));
  EXPECT_TRUE(refuses_yaml("train.steps: 5", {"run.yaml:2", "nest"}));
  EXPECT_TRUE(refuses([] { read("model: {vocab: 9, widht: 8}"); }, {"model.widht", "did you mean model.width?"}));
  EXPECT_TRUE(refuses([] { read(kModel, {"trian.steps=5"}); }, {"command line", "did you mean train.steps?"}));
  EXPECT_TRUE(refuses([] { read(kModel, {"model.widhts=null"}); }, {"did you mean model.widths?"}));
}

TEST(Settings, DistantKeysAreTranslatedOrListed) {
  EXPECT_TRUE(refuses_yaml("train: {global_batch_size: 8}", {"did you mean train.batch?"}));
  EXPECT_TRUE(refuses_yaml("checkpoint: {folder: x}", {"checkpoint.folder", "the keys here are every, keep"}));
}

TEST(Settings, RefusesWhatWouldBeDropped) {
  EXPECT_TRUE(refuses_yaml("train:\n  steps: 1\n  steps: 2", {"run.yaml:4", "repeated", "run.yaml:3"}));
  EXPECT_TRUE(refuses_yaml("---\ntrain: {steps: 1}", {"second YAML document"}));
  EXPECT_TRUE(refuses_yaml("optimizer: {momentum: 0.9}", {"optimizer.momentum", "optimizer.kind is adamw"}));
  EXPECT_TRUE(refuses_yaml("optimizer: {schedule: cosine}", {"optimizer.schedule", "{kind: ...}"}));
  EXPECT_TRUE(refuses([] { read(kModel, {"model.scaling.width_mult=4"}); }, {"model.scaling.kind is standard"}));
}

TEST(Settings, ChangingAKindDropsTheOldKindsKeys) {
  const auto run = read(std::string(kModel) + "optimizer: {betas: [0.8, 0.9], lr: 0.5}", {"optimizer.kind=sgd"});
  EXPECT_EQ(run.resolved.find("optimizer.betas"), std::nullopt);
  EXPECT_EQ(run.schedule.peak, 0.5);
}

TEST(Settings, FilesExtendAndPathsFollowTheirFile) {
  const Scratch scratch;
  scratch.write("base/a.yaml", std::string(kModel) + "data: {train: a.txt, sequence: 5}\ntrain: {seed: 3}");
  const fs::path file =
      scratch.write("b.yaml", "extends: base/a.yaml\ndata: {valid: b.txt}\ntrain: {seed: null}\noutput: out");
  SettingsNode tree = load_settings(file, "");
  EXPECT_EQ(read(tree).data.train.front().name(), scratch / "base/a.txt");
  EXPECT_EQ(read(tree).data.valid.front().name(), scratch / "b.txt");
  EXPECT_EQ(read(tree).data.sequence, 5);
  EXPECT_EQ(read(tree).loop.seed, 0);
  EXPECT_EQ(read(tree).loop.output, fs::current_path() / "out");
  apply_overrides(tree, Overrides{"data.train=c.txt"});
  EXPECT_EQ(read(tree).data.train.front().name(), fs::current_path() / "c.txt");
  EXPECT_TRUE(refuses([&] { load_settings(scratch.write("loop.yaml", "extends: loop.yaml"), ""); }, {"extend itself"}));
}

TEST(Settings, ResolvedSettingsReadBackTheSame) {
  const std::string name = "/tmp/été: \"a\" #1 \\ $x\n.txt";
  const auto run =
      read(kModel, {"data.train=" + name, "optimizer.eps=1e-10", "model.widths=[8, 4]", "parallel.partition=[]"});
  const auto again = read(run.resolved.yaml());
  EXPECT_EQ(again.resolved.entries(), run.resolved.entries());
  EXPECT_EQ(again.data.train.front().name(), name);
}

TEST(Settings, ReadsFilesAsEditorsSaveThem) {
  std::string utf16 = "\xff\xfe";
  for (const char letter : std::string(kModel)) utf16 += {letter, '\0'};
  const std::string windows = "\xef\xbb\xbfmodel:\r\n  vocab: 10\r\n  width: 8\r\n\r\n  layers: 2\r\n  heads: 2\r\n";
  for (const std::string& saved : {windows, "---\n" + std::string(kModel) + "---\n"}) {
    EXPECT_EQ(read(saved).resolved.entries(), read(kModel).resolved.entries());
  }
  EXPECT_TRUE(refuses([&] { read(utf16); }, {"run.yaml, line 1", "iconv -f UTF-16"}));
  EXPECT_TRUE(refuses([] { read("model:\n\tvocab: 10\n"); }, {"run.yaml:2", "tabs"}));
}

TEST(Settings, BoundsNestingAndSize) {
  EXPECT_TRUE(refuses_yaml("train: " + std::string(5000, '['), {"run.yaml"}));
  EXPECT_TRUE(refuses_yaml("train: &a {steps: *a}", {"alias"}));
  std::string bomb = "a0: &a0 [1, 1, 1, 1, 1, 1, 1, 1]\n";
  for (int i = 1; i < 12; ++i) {
    bomb += fmt::format("a{0}: &a{0} [*a{1}, *a{1}, *a{1}, *a{1}, *a{1}, *a{1}]\n", i, i - 1);
  }
  EXPECT_TRUE(refuses_yaml(bomb, {"values at most"}));
  EXPECT_TRUE(refuses([] { read(","); }, {"run.yaml"}));
}

TEST(Settings, DamagedTextIsReadOrRefused) {
  const std::string clean = read(kModel, {"model.layers=4", "model.widths.quantum=4"}).resolved.yaml();
  const std::string_view letters = "{}[],:-#&*!|>'\"% \n\t0.e9x";
  int refused = 0;
  for (uint64_t seed = 0; seed < 400; ++seed) {
    const Random random(seed, "damage");
    std::string text = clean;
    text[random.bits(0) % text.size()] = letters[random.bits(1) % letters.size()];
    try {
      read(text);
    } catch (const InputError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 200);
}

TEST(Settings, EveryKeyIsDocumented) {
  const std::string manual = read_file(CINCH_SOURCE_DIR "/docs/reference/settings.md");
  for (const std::string& key : train::RunSettings::keys()) {
    EXPECT_NE(manual.find("`" + key + "`"), std::string::npos) << key;
  }
}

TEST(Text, FormatsNumbersForPeople) {
  EXPECT_EQ(with_commas(5242880000), "5,242,880,000");
  EXPECT_EQ(with_commas(-100), "-100");
  EXPECT_EQ(with_prefix(999.9e6, "FLOP"), "1.00 GFLOP");
  EXPECT_EQ(as_bytes(3 << 19), "1.50 MiB");
  EXPECT_EQ(as_duration(3725), "1h 02m");
  EXPECT_EQ(printable("a\x1b[0m"), "a\\x1b[0m");
}

}  // namespace
}  // namespace cinch::test
