#include "model/model.h"
#include "tests/support/designs.h"

namespace cinch::test {
namespace {

// The stored names are the independent record of what each tensor is.
Role role_by_name(const std::string& name) {
  const std::vector<std::pair<std::string, Role>> endings{{"embed_tokens.weight", Role::Embedding},
                                                          {"lm_head.weight", Role::Head},
                                                          {"q_proj.weight", Role::Query},
                                                          {"k_proj.weight", Role::Key},
                                                          {"v_proj.weight", Role::Value},
                                                          {"o_proj.weight", Role::AttentionOutput},
                                                          {"depth_kv.weight", Role::DepthKeysValues},
                                                          {"gate_proj.weight", Role::MlpGate},
                                                          {"up_proj.weight", Role::MlpUp},
                                                          {"down_proj.weight", Role::MlpDown},
                                                          {"mlp.gate.weight", Role::Router},
                                                          {"expand.weight", Role::Expansion},
                                                          {"linear.weight", Role::PlainWeight},
                                                          {"layernorm.weight", Role::NormWeight},
                                                          {"post_norm.weight", Role::PostNormWeight},
                                                          {"model.norm.weight", Role::FinalNormWeight},
                                                          {"gate_proj.bias", Role::MlpGateBias},
                                                          {"up_proj.bias", Role::MlpUpBias},
                                                          {"down_proj.bias", Role::MlpDownBias},
                                                          {"q_proj.bias", Role::QueryBias},
                                                          {"k_proj.bias", Role::KeyBias},
                                                          {"v_proj.bias", Role::ValueBias},
                                                          {"o_proj.bias", Role::AttentionOutputBias},
                                                          {"q_norm.weight", Role::QueryNormWeight},
                                                          {"k_norm.weight", Role::KeyNormWeight},
                                                          {"mlp.gate.bias", Role::RouterBias},
                                                          {"linear.bias", Role::PlainBias},
                                                          {"depth.query", Role::SourceQuery}};
  for (const auto& [ending, role] : endings) {
    if (name.ends_with(ending)) return role;
  }
  return Role::Connection;
}

int number_after(const std::string& name, const std::string& word) {
  const size_t at = name.find(word);
  return at == std::string::npos ? -1 : std::stoi(name.substr(at + word.size()));
}

TEST(Roles, EveryParameterSaysWhatItIsAndWhere) {
  for (const std::vector<Overrides>& recipes : {design_recipes(), kind_recipes(), option_recipes()}) {
    for (const Overrides& recipe : recipes) {
      const parallel::Plan plan = plan_of("", recipe);
      for (const Parameter& parameter : plan.parameters) {
        const std::string& name = parameter.shape.name;
        EXPECT_EQ(parameter.role, role_by_name(name)) << name;
        EXPECT_EQ(parameter.layer, number_after(name, "layers.")) << name;
        EXPECT_EQ(parameter.expert, number_after(name, ".experts.")) << name;
      }
    }
  }
}

}  // namespace
}  // namespace cinch::test
