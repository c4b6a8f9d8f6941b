#include "train/train.h"

#include <fstream>
#include <nlohmann/json.hpp>

#include "io/file/atomic_output.h"
#include "io/run/run_directory.h"
#include "tests/support/runs.h"
#include "train/setup/device.h"
#include "train/setup/memory.h"

namespace cinch::test {
namespace {

using Json = nlohmann::json;

std::vector<Json> read_lines(const fs::path& path) {
  std::vector<Json> lines;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) lines.push_back(Json::parse(line));
  return lines;
}

// Returns the log.
std::string train(const Scratch& scratch, const SettingsNode& tree) {
  {
    const std::unique_ptr<std::FILE, int (*)(std::FILE*)> log(std::fopen((scratch / "log").c_str(), "w"), &std::fclose);
    train::train(tree, *distributed::solo_world(), log.get());
  }
  return read_file(scratch / "log");
}

SettingsNode stored_run(const Scratch& scratch, const std::string& config, const Overrides& overrides = {}) {
  SettingsNode tree = load_settings(CINCH_SOURCE_DIR "/tests/data/" + config, "");
  apply_overrides(tree, Overrides{"output=" + (scratch / "run").string(), "threads=1", "device=cpu"} + overrides);
  return tree;
}

void expect_steps(const fs::path& got_file, const fs::path& wanted_file) {
  const std::vector<Json> got = read_lines(got_file);
  const std::vector<Json> wanted = read_lines(wanted_file);
  ASSERT_EQ(got.size(), wanted.size());
  for (size_t i = 0; i < got.size(); ++i) {
    for (const char* key : {"step", "loss", "grad_norm", "lr"}) {
      EXPECT_NEAR(got[i].at(key), wanted[i].at(key), 4e-6 * wanted[i].at(key).get<double>())
          << key << " of step " << i + 1;
    }
  }
}

// What a run computed: each step's figures, and the checksum of every piece of its last state.
std::vector<std::string> outcome(const fs::path& run) {
  std::vector<std::string> facts;
  for (const Json& line : read_lines(run / "metrics.jsonl")) {
    facts.push_back(
        Json{line.at("step"), line.at("loss"), line.at("grad_norm"), line.at("lr"), line.at("tokens")}.dump());
  }
  const io::CheckpointReader checkpoint(io::find_checkpoint(run));
  for (const io::StoredBox& piece : checkpoint.manifest().pieces) facts.push_back(piece.checksum);
  return facts;
}

TEST(Loop, RepeatsThePapersCode) {
  const Scratch scratch;
  train(scratch, stored_run(scratch, "diamond/config.yaml"));
  expect_steps(scratch / "run/metrics.jsonl", CINCH_SOURCE_DIR "/tests/data/diamond/expected.jsonl");
}

TEST(Loop, CarriesOnARunStoredInFormatOne) {
  const Scratch scratch;
  fs::copy(CINCH_SOURCE_DIR "/tests/data/format-1/run", scratch / "run", fs::copy_options::recursive);
  EXPECT_NE(train(scratch, stored_run(scratch, "format-1/config.yaml")).find("resuming after step 3"),
            std::string::npos);
  expect_steps(scratch / "run/metrics.jsonl", CINCH_SOURCE_DIR "/tests/data/format-1/expected.jsonl");
}

TEST(Loop, ResumesBitForBitAcrossEpochsAndADecayingRate) {
  // 40 sequences: five shuffled steps per epoch.
  const Overrides recipe{"data.sequence=49", "optimizer.lr=3e-4", "optimizer.schedule={kind: cosine, warmup: 2}"};
  const Scratch unbroken;
  train(unbroken, tiny_run(unbroken, recipe));
  for (const int stop : {5, 7, 10, 14}) {
    const Scratch scratch;
    train(scratch, tiny_run(scratch, recipe + Overrides{fmt::format("train.stop_after={}", stop)}));
    EXPECT_EQ(std::ssize(read_lines(scratch / "run/metrics.jsonl")), stop);
    train(scratch, tiny_run(scratch, recipe));
    EXPECT_EQ(outcome(scratch / "run"), outcome(unbroken / "run")) << stop;
  }
}

TEST(Loop, CountsBillionsOfTokensExactly) {
  const Scratch scratch;
  const Overrides recipe{"model={vocab: 37, width: 2, layers: 1, heads: 1, mlp_ratio: 1}", "data.sequence=32",
                         "train.batch=32768", "train.micro_batch=256", "train.steps=5001"};
  train(scratch, tiny_run(scratch, recipe + Overrides{"train.stop_after=1"}));
  const fs::path first = io::find_checkpoint(scratch / "run");
  io::Manifest manifest = io::CheckpointReader(first).manifest();
  manifest.position = {4999, 4999, 0, int64_t{4999} << 15, int64_t{4999} << 20};
  io::write_atomically(first / io::kManifestName, io::to_json(manifest));
  fs::rename(first, first.parent_path() / "step-00004999");

  EXPECT_NE(train(scratch, tiny_run(scratch, recipe + Overrides{"train.stop_after=5000"})).find("5,242,880,000 tokens"),
            std::string::npos);
  EXPECT_EQ(read_lines(scratch / "run/metrics.jsonl").back().at("tokens"), 5242880000);
  train(scratch, tiny_run(scratch, recipe));
  EXPECT_EQ(io::CheckpointReader(io::find_checkpoint(scratch / "run")).manifest().position,
            (io::RunPosition{5001, 5001, 0, 163872768, 5243928576}));
}

TEST(Loop, KeepsItsStepsWhenABadIdLiesBeyondTheScan) {
  const Scratch scratch;
  const int64_t tokens = io::TokenStream::kFullScanTokens + 1;
  std::string ids(20000, '\1');
  ids.back() = 99;
  const std::string header = npy_header("|u1", std::to_string(tokens) + ",");
  const fs::path file = scratch.write("large.npy", header + ids);
  fs::resize_file(file, header.size() + tokens);
  const SettingsNode tree = tiny_run(
      scratch, {"data.train=" + file.string(), "data.shuffle=false", "train.batch=1000", "train.micro_batch=500"});
  EXPECT_TRUE(refuses([&] { train(scratch, tree); }, {"position 19,999", "id 99"}));
  EXPECT_EQ(io::find_checkpoint(scratch / "run").filename(), "step-00000002");
}

TEST(Loop, SkippedStepsNeverPushOutAGoodCheckpoint) {
  const Scratch scratch;
  const Overrides recipe{"optimizer={kind: sgd, lr: 1e30, clip: 0, schedule: {warmup: 1}}", "checkpoint.keep=1"};
  train(scratch, tiny_run(scratch, recipe + Overrides{"train.stop_after=1"}));
  EXPECT_NE(train(scratch, tiny_run(scratch, recipe + Overrides{"train.stop_after=4"})).find("step 4 is skipped"),
            std::string::npos);
  EXPECT_EQ(io::list_checkpoints(scratch / "run").size(), 2);
}

TEST(Loop, ResumingKeepsAsManyCheckpointsAsBefore) {
  const Scratch scratch;
  train(scratch, tiny_run(scratch, {"checkpoint={every: 1, keep: all}", "train.stop_after=5"}));
  train(scratch, tiny_run(scratch, {"train.stop_after=6"}));
  EXPECT_EQ(io::list_checkpoints(scratch / "run").size(), 6);
  // A new rule binds only what is saved under it.
  train(scratch, tiny_run(scratch, {"checkpoint={every: 1, keep: 2}"}));
  const std::vector<fs::path> kept = io::list_checkpoints(scratch / "run");
  ASSERT_EQ(kept.size(), 6 + 2);
  EXPECT_EQ(kept[5].filename(), "step-00000006");
  EXPECT_EQ(kept[6].filename(), "step-00000019");
}

TEST(Loop, ARunThatEndsDivergedFailsEveryTime) {
  for (const std::string steps : {"1", "3"}) {
    const Scratch scratch;
    const SettingsNode tree =
        tiny_run(scratch, {"optimizer={kind: sgd, lr: 1e30, clip: 0}", "data.split=0.1", "train.steps=" + steps});
    for (int attempt = 0; attempt < 2; ++attempt) EXPECT_THROW(train(scratch, tree), distributed::SharedError) << steps;
    EXPECT_TRUE(io::list_checkpoints(scratch / "run").empty());
  }
}

TEST(Loop, WarnsOfLikelyMistakes) {
  const Scratch scratch;
  const fs::path text = scratch.write("corpus.txt", std::string(500, 'a'));
  const std::string log =
      train(scratch, tiny_run(scratch, {"data.train=" + text.string(), "model.vocab=600", "data.split=0.9",
                                        "train.steps=1", "optimizer.schedule.warmup=2"}));
  for (const char* warning : {"read as bytes", "held out, not trained on", "warm-up steps"}) {
    EXPECT_NE(log.find(warning), std::string::npos) << warning;
  }
}

TEST(Trainer, ValidationCountsEverySequenceOnce) {
  const Scratch scratch;
  Rig rig(tiny_run(scratch, {"data.split=0.0385", "train.batch=6", "train.micro_batch=3"}));
  ASSERT_EQ(rig.data.valid().count(), 11);
  std::vector<int32_t> ids(11 * 7 + 1);
  io::TokenFile(scratch / "tokens.npy").read(2000 - std::ssize(ids), ids, 37);
  const double wanted = reference_loss(rig.run.model, rig.whole(parallel::kWeights), {ids.begin(), ids.end() - 1},
                                       {ids.begin() + 1, ids.end()}, 7, 1)
                            .loss;
  EXPECT_NEAR(rig.trainer.validate(), wanted, 2e-6);
}

TEST(Threads, RanksOnOneMachineShareItsCpus) {
  const std::vector<train::Affinity> affinities{
      {"a", {0, 1, 2, 3}}, {"a", {0, 1, 2, 3}}, {"a", {4}}, {"b", {0, 1, 2, 3}}};
  EXPECT_EQ(train::choose_threads(affinities, 0, 2).advice, "");
  EXPECT_TRUE(train::choose_threads(affinities, 0, 3).advice.starts_with("6 threads share 4 CPUs"));
  EXPECT_TRUE(train::choose_threads(affinities, 2, 2).advice.starts_with("2 threads share 1 CPU"));
  EXPECT_EQ(train::choose_threads(affinities, 3, 4).advice, "");
}

TEST(Memory, ARefusalNamesWhatWouldFit) {
  const auto refused = [](const Overrides& overrides, int64_t gibibytes, const std::vector<std::string>& parts) {
    const Overrides job =
        Overrides{"device=cuda", "data.train=x", "train.batch=8", "train.micro_batch=1", "train.recompute=none"} +
        overrides;
    auto run = train::RunSettings::read(train::with(load_settings("2b", CINCH_SOURCE_DIR "/configs"), job), 1);
    const parallel::Plan plan = run.choose().plan;
    run.record(plan);
    return refuses(
        [&] {
          train::check_memory(run, plan, parallel::rank_bytes(plan), {{"the GPU", gibibytes << 30}});
        },
        parts);
  };
  EXPECT_FALSE(refused({}, 79, {}));
  EXPECT_TRUE(
      refused({"train.micro_batch=8"}, 79, {"on the GPU, which has 79.0 GiB free", "fit with train.micro_batch="}));
  EXPECT_TRUE(refused({}, 39, {"fit with train.recompute="}));
  EXPECT_TRUE(refused({}, 16, {"It would fit with", "on 4 ranks"}));
  EXPECT_TRUE(refused({}, 1, {"smaller model"}));
}

TEST(Loop, RecomputationChangesNoBit) {
  const Overrides recipe{"model.kv_heads=2", "train.steps=3"};
  const Scratch kept;
  train(kept, tiny_run(kept, recipe));
  for (const std::string level : {"cheap", "full"}) {
    const Scratch scratch;
    train(scratch, tiny_run(scratch, recipe + Overrides{"train.recompute=" + level}));
    EXPECT_EQ(outcome(scratch / "run"), outcome(kept / "run")) << level;
  }
}

}  // namespace
}  // namespace cinch::test
