// Compiles one C++ file as `clang++ -O2 -g -S -o -` does, in this process.
#include "clang/CodeGen/CodeGenAction.h"
#include "clang/Driver/CreateInvocationFromArgs.h"
#include "clang/Frontend/CompilerInstance.h"
#include "llvm/Plugins/PassPlugin.h"
#include "llvm/Support/TargetSelect.h"

// Debian's libraries refer to Polly, which is a package of its own.
llvm::PassPluginLibraryInfo getPollyPluginInfo() {
  return {LLVM_PLUGIN_API_VERSION, "none", "0", [](llvm::PassBuilder &) {}};
}

int main(int argc, char **argv) {
  if (argc != 2) {
    llvm::errs() << "usage: clang FILE.cpp\n";
    return 2;
  }
  llvm::InitializeNativeTarget();
  llvm::InitializeNativeTargetAsmPrinter();
  llvm::InitializeNativeTargetAsmParser();
  // The first word only tells the driver where the installed headers are.
  const char *words[] = {INSTALLED_CLANG, "-std=c++17", "-Wall", "-O2", "-g", argv[1]};
  std::shared_ptr<clang::CompilerInvocation> invocation = clang::createInvocation(words);
  if (!invocation)
    return 1;
  invocation->getFrontendOpts().OutputFile = "-";
  invocation->getFrontendOpts().DisableFree = true;
  clang::CompilerInstance compiler(invocation);
  compiler.createVirtualFileSystem();
  compiler.createDiagnostics();
  clang::EmitAssemblyAction action;
  return !compiler.ExecuteAction(action);
}
