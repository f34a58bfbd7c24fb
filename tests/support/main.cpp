// The entry point of every test program. In CI, a skipped case fails the program unless it needs a GPU or PyTorch.

#include <catch2/catch_session.hpp>
#include <catch2/reporters/catch_reporter_event_listener.hpp>
#include <catch2/reporters/catch_reporter_registrars.hpp>
#include <cstdio>
#include <cstdlib>
#include <print>
#include <string>

namespace {

bool has_unexpected_skip = false;

class SkipListener : public Catch::EventListenerBase {
 public:
  using EventListenerBase::EventListenerBase;

  void assertionEnded(const Catch::AssertionStats& stats) override {
    if (stats.assertionResult.getResultType() != Catch::ResultWas::ExplicitSkip || std::getenv("CI") == nullptr) return;
    const std::string reason(stats.assertionResult.getMessage());
    if (reason.starts_with("no GPU") || reason.starts_with("no PyTorch")) return;
    has_unexpected_skip = true;
    std::println(stderr, R"(error: CI is set, so a case may skip only for "no GPU" or "no PyTorch", not for: {})",
                 reason);
  }
};

}  // namespace

CATCH_REGISTER_LISTENER(SkipListener)

int main(int argc, char** argv) {
  const int status = Catch::Session().run(argc, argv);
  return has_unexpected_skip ? EXIT_FAILURE : status;
}
