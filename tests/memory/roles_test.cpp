#include "memory/fixture.hpp"

namespace repliq::test {
namespace {

enum class Role { input, activations, scratch, unset };

std::string to_string(Role role) {
  return std::array{"input", "activations", "scratch", "unset"}[static_cast<std::size_t>(role)];
}

class Roles : public MemoryTest {
 protected:
  Roles() {
    roles.scope_out(Role::input);
    roles.set(Role::activations, "act");
    roles.set(Role::scratch, "tmp");
  }
  static std::string place(const Array& array) {
    return Workspaces::workspace_of(array).value_or("");
  }

  WorkspaceManager<Role> roles{context};
};

TEST_F(Roles, AreConfiguredPieceByPieceOrByDefault) {
  EXPECT_EQ(message_of([&] { roles.is_open(Role::unset); }),
            "role unset has no configuration; set one, or scope it out");
  roles.set_name(Role::unset, "late");
  EXPECT_FALSE(roles.is_configured(Role::unset));
  roles.set_config(Role::unset, {.initial_bytes = 8});
  EXPECT_EQ(roles.config(Role::unset)->initial_bytes, 8);
  EXPECT_FALSE(roles.is_open(Role::unset));

  roles.set_name(Role::input, "ignored");
  EXPECT_TRUE(roles.is_scoped_out(Role::input));
  roles.set(Role::input, "act");
  EXPECT_FALSE(roles.is_scoped_out(Role::input));
  roles.scope_out(Role::scratch);
  EXPECT_EQ(roles.name(Role::scratch), std::nullopt);

  enum class Nameless { only = 7 };
  WorkspaceManager<Nameless> others(context);
  EXPECT_THAT(message_of([&] { std::ignore = others.open(Nameless::only); }),
              HasSubstr("role 7 has no"));
  others.set_default("shared");
  EXPECT_EQ(others.name(Nameless::only), "shared");
  others.scope_out_by_default();
  EXPECT_EQ(place(others.allocate(Nameless::only, DType::u8, {1})), "");
}

TEST_F(Roles, OpenTogetherOrNotAtAll) {
  EXPECT_THROW(std::ignore = roles.open({Role::activations, Role::unset}), Error);
  EXPECT_FALSE(spaces.any_open());
  EXPECT_EQ(message_of([&] { roles.allocate(Role::scratch, DType::u8, {1}); }),
            "role scratch (workspace \"tmp\") is not open");

  const WorkspaceScopes both = roles.open({Role::activations, Role::scratch});
  roles.require_current(Role::scratch);
  EXPECT_THAT(message_of([&] { roles.require_current(Role::activations); }),
              HasSubstr("not current"));
  EXPECT_THAT(message_of([&] { roles.require_closed(Role::activations); }), HasSubstr("is open"));
  roles.require_open(Role::input);
  roles.require_closed(Role::input);
  roles.require_current(Role::input);
  const WorkspaceScope borrowed = roles.borrow(Role::activations);
  EXPECT_EQ(place(scalar(0)), "act");
}

TEST_F(Roles, MakeArraysWhereTheySay) {
  const WorkspaceScopes both = roles.open({Role::activations, Role::scratch});
  const Array zeros = roles.allocate(Role::activations, DType::f32, {2, 3},
                                     {.zeroed = true, .order = Order::column_major});
  EXPECT_EQ(place(zeros), "act");
  EXPECT_EQ(read(zeros), Floats(6));
  EXPECT_EQ(roles.clone(Role::scratch, zeros).strides(), Strides({1, 2}));
  EXPECT_TRUE(roles.clone(Role::scratch, zeros, Order::row_major).contiguous());
  EXPECT_EQ(place(roles.clone(Role::input, zeros)), "");

  const Array detached = counting({2});
  EXPECT_THAT(read<int>(roles.convert(Role::scratch, detached, DType::i32)), ElementsAre(0, 1));
  EXPECT_EQ(roles.convert(Role::scratch, detached, DType::f32).data(), detached.data());
  EXPECT_EQ(roles.convert(Role::activations, zeros, DType::f32).data(), zeros.data());
  EXPECT_EQ(place(roles.convert(Role::scratch, zeros, DType::f32)), "tmp");
  EXPECT_EQ(place(roles.convert(Role::scratch, detached, DType::f32, true)), "tmp");
  EXPECT_TRUE(spaces.get("tmp").is_current());
}

TEST_F(Roles, ValidateAndMoveArrays) {
  const Array detached = counting({2});
  EXPECT_EQ(roles.leverage_to(Role::unset, detached).data(), detached.data());
  const WorkspaceScopes both = roles.open({Role::activations, Role::scratch});
  const Array array = scalar(5);
  EXPECT_EQ(roles.validate(Role::scratch, array).data(), array.data());
  EXPECT_EQ(message_of([&] { roles.validate(Role::activations, array); }),
            "role activations (workspace \"act\") got an array that lies in workspace \"tmp\"");
  EXPECT_EQ(place(roles.validate(Role::activations, array, {.move = true})), "act");
  EXPECT_EQ(place(roles.validate(Role::input, array, {.move = true})), "");
  EXPECT_EQ(place(roles.validate(Role::scratch, detached, {.move = true})), "");
  EXPECT_THAT(
      message_of([&] { roles.validate(Role::scratch, detached, {.require_attached = true}); }),
      HasSubstr("got a detached array"));
  EXPECT_THAT(read(roles.leverage_to(Role::activations, array)), ElementsAre(5));

  roles.exempt("tmp");
  EXPECT_EQ(roles.leverage_to(Role::activations, array).data(), array.data());
  EXPECT_EQ(roles.validate(Role::activations, array).data(), array.data());
}

}  // namespace
}  // namespace repliq::test
