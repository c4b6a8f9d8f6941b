#include <cmath>
#include <fstream>
#include <numeric>
#include <set>

#include "core/error.h"
#include "io/data/dataset.h"
#include "tests/support/files.h"

namespace cinch::test {
namespace {

using Ids = std::vector<int32_t>;

Ids read(const fs::path& path, int64_t vocab = 100000) {
  const io::TokenFile file(io::tokens_path(path));
  Ids ids(file.size());
  file.read(0, ids, vocab);
  return ids;
}

std::string megatron_index(uint8_t type_code, int64_t width, const std::vector<int32_t>& lengths) {
  std::vector<int64_t> offsets;
  offsets.reserve(lengths.size());
  int64_t offset = 0;
  for (const int32_t length : lengths) offsets.push_back(std::exchange(offset, offset + width * length));
  return std::string("MMIDIDX\0\0", 9) + bytes_of<int64_t>({1}) + static_cast<char>(type_code) +
         bytes_of<int64_t>({std::ssize(lengths), 2}) + bytes_of(lengths) + bytes_of(offsets) +
         bytes_of<int64_t>({0, std::ssize(lengths)});
}

io::Dataset dataset(const fs::path& file, int64_t sequence, uint64_t seed = 0, double split = 0, int64_t vocab = 256) {
  return {{.train = {{.paths = {file}}}, .split = split, .sequence = sequence}, vocab, seed};
}

TEST(TokenFile, IdsAboveSixteenBitsReadBack) {
  const Scratch scratch;
  const Ids ids{1, 70000, 99999};
  EXPECT_EQ(read(scratch.write("a.npy", npy_header("<i4", "3,") + bytes_of(ids))), ids);
  EXPECT_EQ(read(scratch.write("b.npy", npy_header("<u8", "1, 3") + bytes_of<uint64_t>({1, 70000, 99999}))), ids);
  scratch.write("corpus.v2.bin", bytes_of(ids));
  scratch.write("corpus.v2.idx", megatron_index(4, 4, {2, 1}));
  for (const char* name : {"corpus.v2", "corpus.v2.bin", "corpus.v2.idx"}) EXPECT_EQ(read(scratch / name), ids);
}

TEST(TokenFile, ReadsSmallAndBigEndianTypes) {
  const Scratch scratch;
  EXPECT_EQ(read(scratch.write("a.npy", npy_header("<u2", "1,") + bytes_of<uint16_t>({65535}))), Ids{65535});
  EXPECT_EQ(read(scratch.write("b.npy", npy_header(">u2", "1,") + "\x01\x02")), Ids{258});
  EXPECT_EQ(read(scratch.write("c.npy", npy_header("|u1", "1,") + "\xff")), Ids{255});
  EXPECT_EQ(read(scratch.write("d.txt", "\xef\xbb\xbfh\xc3\xa9")), (Ids{'h', 0xc3, 0xa9}));
}

TEST(TokenFile, NamesAnIdOutsideTheVocabulary) {
  const Scratch scratch;
  const fs::path wide =
      scratch.write("a.npy", npy_header("<i8", "2,") + bytes_of<int64_t>({5, (int64_t{1} << 32) + 5}));
  EXPECT_TRUE(refuses([&] { read(wide); }, {"a.npy", "position 1", "4294967301", "model.vocab"}));
  const fs::path negative = scratch.write("b.npy", npy_header("<i2", "1,") + bytes_of<int16_t>({-100}));
  EXPECT_TRUE(refuses([&] { read(negative); }, {"-100"}));
  EXPECT_TRUE(refuses([&] { read(scratch.write("c.txt", "z"), 100); }, {"122", "model.vocab=256"}));
}

TEST(TokenFile, ReadsPastFourGibibytes) {
  constexpr int64_t kTokens = (int64_t{9} << 30) / 4;
  const Scratch scratch;
  const std::string header = npy_header("<i4", std::to_string(kTokens) + ",");
  scratch.write("pair.idx", megatron_index(4, 4, {kTokens / 2, kTokens / 2}));
  const std::vector<int64_t> positions{(int64_t{1} << 29) + 1, (int64_t{1} << 30) + 1, (int64_t{1} << 31) + 1,
                                       kTokens - 1};
  for (const auto& [name, start] : {std::pair("big.npy", header), std::pair("pair.bin", std::string())}) {
    const fs::path path = scratch.write(name, start);
    std::fstream sparse(path, std::ios::in | std::ios::out | std::ios::binary);
    for (size_t i = 0; i < positions.size(); ++i) {
      sparse.seekp(std::ssize(start) + 4 * positions[i]) << bytes_of<int32_t>({70000 + static_cast<int32_t>(i)});
    }
    sparse.close();
    const io::Dataset data = dataset(path, 1, 0, 0, 100000);
    ASSERT_EQ(data.tokens(), kTokens);
    Ids ids(2);
    for (size_t i = 0; i < positions.size(); ++i) {
      data.sources().front().read(positions[i] - 1, ids);
      EXPECT_EQ(ids, (Ids{0, 70000 + static_cast<int32_t>(i)}));
    }
    // The scan only samples a file this large, but always reaches its end.
    EXPECT_TRUE(refuses([&] { dataset(path, 1, 0, 0, 70003).scan(); }, {"2,415,919,103"}));
  }
}

TEST(TokenFile, DamagedHeadersAreReadOrRefused) {
  const Scratch scratch;
  scratch.write("pair.bin", bytes_of<uint16_t>({1, 2, 3}));
  const std::string npy = npy_header("<u2", "3,") + bytes_of<uint16_t>({1, 2, 3});
  for (const auto& [name, clean] : {std::pair("a.npy", npy), std::pair("pair.idx", megatron_index(8, 2, {1, 2}))}) {
    size_t refused = 0;
    for (size_t at = 0; at < clean.size(); ++at) {
      std::string flipped = clean;
      flipped[at] = static_cast<char>(~flipped[at]);
      for (const std::string& damaged : {flipped, clean.substr(0, at)}) {
        try {
          EXPECT_EQ(read(scratch.write(name, damaged)).size(), 3);
        } catch (const InputError&) {
          ++refused;
        }
      }
    }
    EXPECT_GT(refused, clean.size());
  }
}

TEST(Dataset, EachEpochIsANewPermutation) {
  const Scratch scratch;
  const fs::path text = scratch.write("a.txt", std::string(203, 'a'));
  const auto epoch = [&](uint64_t seed, int64_t index) {
    const io::Dataset data = dataset(text, 4, seed);
    std::vector<int64_t> order(data.sources().front().sequences(4));
    for (int64_t i = 0; i < std::ssize(order); ++i)
      order[i] = data.sequence_at(index * std::ssize(order) + i).first_token / 4;
    return order;
  };
  std::vector<int64_t> all(50);
  std::iota(all.begin(), all.end(), 0);
  const std::set orders{all, epoch(0, 0), epoch(0, 1), epoch(1, 0), epoch(0, int64_t{1} << 32)};
  EXPECT_EQ(orders.size(), 5);
  for (const auto& order : orders) EXPECT_TRUE(std::is_permutation(order.begin(), order.end(), all.begin(), all.end()));
}

TEST(Dataset, SplitSharesNoToken) {
  const Scratch scratch;
  const io::Dataset data = dataset(scratch.write("a.txt", std::string(91, 'a') + std::string(9, 'b')), 4, 0, 0.08);
  ASSERT_EQ(data.valid().count(), 2);
  ASSERT_EQ(data.sources().front().sequences(4), 22);
  Ids ids(5);
  data.valid().parts().front().read(0, ids);
  EXPECT_EQ(ids, Ids(5, 'b'));
  data.sources().front().read(84, ids);
  EXPECT_EQ(ids, Ids(5, 'a'));
  EXPECT_TRUE(refuses([&] { dataset(scratch / "a.txt", 60, 0, 0.1); }, {"data.split", "a.txt"}));
}

TEST(Dataset, ChecksumFollowsTheIdsAlone) {
  const Scratch scratch;
  const auto checksum = [&](const char* name, const std::string& bytes) {
    return dataset(scratch.write(name, bytes), 1).scan();
  };
  std::string text(50000, 'a');
  const std::string original = checksum("a.txt", text);
  EXPECT_EQ(checksum("b.npy", npy_header("<i4", "50000,") + bytes_of(Ids(50000, 'a'))), original);
  EXPECT_NE(checksum("c.txt", text + "a"), original);
  text[33333] = 'b';
  EXPECT_NE(checksum("d.txt", text), original);
}

TEST(Mix, EveryStretchHoldsTheWeightsAndEachSourceCountsOn) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    const Random random(seed, "weights");
    std::vector<double> weights(2 + seed % 40);
    for (size_t i = 0; i < weights.size(); ++i) weights[i] = std::pow(random.uniform(i), 1 + seed % 7);
    const io::Mix mix(weights);
    const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
    const int64_t start = seed % 2 == 0 ? 0 : static_cast<int64_t>(random.bits(99) >> 9);
    std::vector<int64_t> counts(weights.size());
    std::vector<int64_t> last(weights.size(), -1);
    for (int64_t length = 1; length <= 1000; ++length) {
      const auto [source, index] = mix.at(start + length - 1);
      ASSERT_TRUE(index == last[source] + 1 || (start > 0 && counts[source] == 0));
      last[source] = index;
      ++counts[source];
      for (size_t i = 0; i < weights.size(); ++i) {
        ASSERT_NEAR(static_cast<double>(counts[i]), static_cast<double>(length) * weights[i] / sum, 2.5) << seed;
      }
    }
  }
}

// Stored runs rely on it.
TEST(Mix, KnowsHowOftenEachSourceWasDrawn) {
  const io::Mix mix(std::vector{5.0, 0.1, 3.0, 2.0, 7.0});
  std::vector<int64_t> counts(5);
  for (int64_t position = 0; position < 1000; ++position) {
    for (size_t source = 0; source < counts.size(); ++source) ASSERT_EQ(mix.drawn(source, position), counts[source]);
    ++counts[mix.at(position).source];
  }
}

TEST(Mix, KeepsItsOrder) {
  const io::Mix mix(std::vector{5.0, 3.0, 2.0});
  std::string order;
  for (int64_t position = 0; position < 10; ++position) order += std::to_string(mix.at(position).source);
  EXPECT_EQ(order, "0102010201");
}

}  // namespace
}  // namespace cinch::test
