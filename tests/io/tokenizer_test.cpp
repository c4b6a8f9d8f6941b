#include "io/tokenizer/tokenizer.h"

#include <gtest/gtest.h>

#include <random>

#include "io/tokenizer/bpe/pattern.h"
#include "io/tokenizer/bpe/unicode.h"
#include "tests/support/files.h"

// What the command cannot reach, as it refuses text that is not UTF-8. tests/cli compares the ids with other
// libraries'.
namespace cinch::io {
namespace {

// With stray, cut and overlong sequences, and a surrogate.
std::string random_text(std::mt19937& random) {
  static const std::vector<std::string> parts{"a",
                                              "Z",
                                              "words",
                                              "LONGERWORD",
                                              "'",
                                              "s",
                                              "LL",
                                              "re",
                                              "ſ",
                                              " ",
                                              " ",
                                              "\t",
                                              "\n",
                                              "\r",
                                              "1",
                                              "42",
                                              "٣",
                                              "!",
                                              "@[`{",
                                              "é",
                                              "\u0301",
                                              "\u180e",
                                              "\u00a0",
                                              "\u3000",
                                              "中",
                                              "\U00031350",
                                              "\U00011f50",
                                              "\U00011de0",
                                              "\x80",
                                              "\xff",
                                              "\xe4\xb8",
                                              "\xc0\x80",
                                              "\xed\xa0\x80",
                                              "\xf4\x90\x80\x80",
                                              std::string(1, '\0')};
  std::string text;
  for (auto count = random() % 12; count > 0; --count) text += parts[random() % parts.size()];
  return text;
}

TEST(Tokenizer, ScannersSplitAsTheirPatternsDo) {
  std::mt19937 random(1);
  for (const std::string source :
       {bpe::kGpt2Pattern, bpe::kCl100kPattern, bpe::kLlama3Pattern, bpe::kQwenPattern, bpe::kDigitPattern}) {
    const bpe::Split known{source};
    const bpe::Split disguised{"(?:" + source + ")"};
    ASSERT_TRUE(bpe::scanner_for(known) != nullptr && bpe::scanner_for(disguised) == nullptr);
    const bpe::Pattern scanner(known);
    const bpe::Pattern pcre(disguised);
    for (int i = 0; i < 20000; ++i) {
      const std::string text = random_text(random);
      std::vector<std::string_view> found;
      std::vector<std::string_view> expected;
      scanner.split(text, found);
      pcre.split(text, expected);
      ASSERT_EQ(found, expected) << source;
    }
  }
}

TEST(Tokenizer, ComposingLeavesInvalidBytes) {
  std::string copy;
  EXPECT_EQ(bpe::to_nfc("\xff\u0301e\u0301\x80\u0301e\xe4\xb8\u0323", copy), "\xff\u0301é\x80\u0301e\xe4\xb8\u0323");
}

TEST(Tokenizer, BytesSurviveSaving) {
  const test::Scratch folder;
  Tokenizer().save(folder / "");
  EXPECT_TRUE(Tokenizer(folder / "").is_bytes());
}

// The JSON of plain bytes, with one merge added.
Tokenizer merging(const test::Scratch& folder, std::string json, const std::string& pair) {
  json.replace(json.find(R"("merges":[])"), 11, R"("merges":[")" + pair.substr(0, 1) + " " + pair.substr(1) + "\"]");
  json.insert(json.find(R"("vocab":{)") + 9, "\"" + pair + "\":256,");
  json.replace(json.rfind(R"("use_regex":false)"), 17, R"("use_regex":true)");
  return Tokenizer(folder.write(pair + ".json", json));
}

TEST(Tokenizer, AnyBytesComeBackWhileTwoTakeTurnsOnAThread) {
  const test::Scratch folder;
  Tokenizer().save(folder / "");
  const std::string bytes = test::read_file(folder / "tokenizer.json");
  const std::vector tokenizers{merging(folder, bytes, "wo"), merging(folder, bytes, "re")};
  std::mt19937 random(2);
  for (int i = 0; i < 2000; ++i) {
    const std::string text = random_text(random) + " wore";
    for (const Tokenizer& tokenizer : tokenizers) {
      std::vector<int32_t> ids;
      tokenizer.encode(text, ids);
      ASSERT_LT(ids.size(), text.size());
      ids.insert(ids.end(), {-1, 257});
      ASSERT_EQ(tokenizer.decode(ids), text);
    }
  }
}

}  // namespace
}  // namespace cinch::io
