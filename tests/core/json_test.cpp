#include <catch2/catch_test_macros.hpp>
#include <vector>

#include "core/error.hpp"
#include "core/json_reader.hpp"

namespace rankwise {
namespace {

TEST_CASE("JSON objects keep the key order of Python's json module") {
  const std::string text = R"({"z":[1,-2,0.5,{"y":null,"x":true},[]],"a":{},"m":"text"})";
  CHECK(parse_json(text).dump() == text);
  CHECK(parse_json(R"({"b":1,"a":2,"b":[3],"c":NaN})").dump() == R"({"b":[3],"a":2,"c":"NaN"})");
  CHECK(parse_json("7") == 7);
}

TEST_CASE("sorted serialization ignores the key order at every depth") {
  CHECK(serialize_sorted_json(parse_json(R"({"b":[{"y":1,"x":2}],"a":0})")) == R"({"a":0,"b":[{"x":2,"y":1}]})");
}

TEST_CASE("malformed or deeply nested JSON is rejected") {
  for (const char* text : {"", "{", R"({"a":1}})", "[1,]"}) CHECK_THROWS_AS(parse_json(text), Error);
  CHECK_THROWS_AS(parse_json(std::string(65, '[') + std::string(65, ']')), Error);
}

TEST_CASE("an integer is read only if the target type represents it exactly") {
  CHECK(read_json_as<int>(parse_json("-2147483648")) == std::numeric_limits<int>::min());
  CHECK(read_json_as<int>(parse_json("8.0")) == 8);
  for (const char* text : {"2147483648", "-2147483649", "0.5", "1e12", "true", "null", R"("8")", "[8]", "NaN"}) {
    CHECK_FALSE(read_json_as<int>(parse_json(text)));
  }
  CHECK(read_json_as<Index>(parse_json("9223372036854775807")) == std::numeric_limits<Index>::max());
  for (const char* text : {"9223372036854775808", "-9223372036854775809", "1e30"}) {
    CHECK_FALSE(read_json_as<Index>(parse_json(text)));
  }
  CHECK(read_json_as(parse_json("3"), 1, 3) == 3);
  CHECK_FALSE(read_json_as(parse_json("4"), 1, 3));
}

TEST_CASE("numbers, strings, booleans and lists are not converted to one another") {
  CHECK(read_json_as<float>(parse_json("2")) == 2.0F);
  CHECK_FALSE(read_json_as<float>(parse_json("1e39")));
  CHECK_FALSE(read_json_as<bool>(parse_json("1")));
  CHECK_FALSE(read_json_as<std::string>(parse_json("1")));
  CHECK(read_json_as<std::vector<int>>(parse_json("[1, 2]")) == std::vector{1, 2});
  CHECK(read_json_as<std::vector<int>>(parse_json("1")) == std::vector{1});
  for (const char* text : {"[1, 2.5]", R"({"a": 1})"}) CHECK_FALSE(read_json_as<std::vector<int>>(parse_json(text)));
}

}  // namespace
}  // namespace rankwise
