// A clang-tidy plugin. Left alone, clang-tidy runs every check over the standard library and all of
// usbrdma in each translation unit, which is nine tenths of its time, and then hides what it finds
// in the first. With the "check" usbrdma-own-code, the others see only declarations that are in no
// system header.

#include <clang-tidy/ClangTidyCheck.h>
#include <clang-tidy/ClangTidyModule.h>
#include <clang-tidy/ClangTidyModuleRegistry.h>

#include <vector>

namespace {

namespace matchers = clang::ast_matchers;
namespace tidy = clang::tidy;

struct own_code : tidy::ClangTidyCheck {
  using ClangTidyCheck::ClangTidyCheck;

  // The unit is matched before anything in it is visited.
  void registerMatchers(matchers::MatchFinder* finder) override {
    finder->addMatcher(matchers::translationUnitDecl(), this);
  }

  void check(const matchers::MatchFinder::MatchResult& unit) override {
    std::vector<clang::Decl*> own;
    for (clang::Decl* declaration : unit.Context->getTranslationUnitDecl()->noload_decls()) {
      const clang::SourceLocation place = declaration->getLocation();
      if (place.isInvalid()) continue;
      if (!unit.SourceManager->isInSystemHeader(place)) own.push_back(declaration);
    }
    unit.Context->setTraversalScope(own);
  }
};

struct checks : tidy::ClangTidyModule {
  void addCheckFactories(tidy::ClangTidyCheckFactories& factories) override {
    factories.registerCheck<own_code>("usbrdma-own-code");
  }
};

const tidy::ClangTidyModuleRegistry::Add<checks> registration("usbrdma", "");

}  // namespace
