// The first-level instrumentation: puts a call to llvm_first_trigger() on every loop back-edge.
//
// `reopt cc` builds this file against the user's LLVM, 16 or later. As a clang plugin it runs after every other IR
// pass, so that it blocks none of them. In opt it is -passes=reopt-triggers.

#include "llvm/ADT/SetVector.h"
#include "llvm/Analysis/CFG.h"
#include "llvm/Config/llvm-config.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/Module.h"
#include "llvm/Passes/PassBuilder.h"
#include "llvm/Transforms/Utils/BasicBlockUtils.h"
#if LLVM_VERSION_MAJOR >= 22
#include "llvm/Plugins/PassPlugin.h"
#else
#include "llvm/Passes/PassPlugin.h"
#endif
#if LLVM_VERSION_MAJOR >= 17
#include "llvm/TargetParser/Triple.h"
#else
#include "llvm/ADT/Triple.h"
#endif

using namespace llvm;

namespace {

constexpr const char *TriggerName = "llvm_first_trigger";
constexpr const char *PassName = "reopt-triggers";

// Whether a call in this module becomes the five-byte direct call that the controller can remove.
bool isSupported(const Module &M) {
    const Triple Target(M.getTargetTriple());
    return Target.getArch() == Triple::x86_64 && Target.isOSLinux() && !Target.isX32() &&
           M.getCodeModel() != CodeModel::Large;
}

// Bitcode can go through the pass twice: once in opt, and again when `reopt cc` compiles the result.
bool hasTrigger(const Function &F) {
    return any_of(instructions(F), [](const Instruction &I) {
        const auto *Call = dyn_cast<CallInst>(&I);
        return Call && Call->getCalledOperand()->getName() == TriggerName;
    });
}

FunctionCallee declareTrigger(Module &M) {
    FunctionCallee Trigger = M.getOrInsertFunction(TriggerName, Type::getVoidTy(M.getContext()));
    if (auto *F = dyn_cast<Function>(Trigger.getCallee()); F && F->isDeclaration()) {
        // Each executable and shared library has a hidden copy, so no call goes through the PLT.
        F->setVisibility(GlobalValue::HiddenVisibility);
        F->setCallingConv(CallingConv::PreserveAll);
        F->setOnlyAccessesInaccessibleMemory();
        F->setDoesNotThrow();
        F->setWillReturn();
    }
    return Trigger;
}

// The instruction before which a call runs when control goes from `From` to `To`.
Instruction *pointOnEdge(BasicBlock *From, BasicBlock *To) {
    Instruction *Branch = From->getTerminator();
    if (From->getUniqueSuccessor() == To)
        return Branch;
    if (!isa<IndirectBrInst>(Branch) && !isa<CallBrInst>(Branch) && !To->isEHPad()) {
        const auto Options = CriticalEdgeSplittingOptions().setMergeIdenticalEdges().setKeepOneInputPHIs();
        if (BasicBlock *Edge = SplitCriticalEdge(Branch, GetSuccessorNumber(From, To), Options))
            return Edge->getTerminator();
    }
    // A computed jump or an unwind leaves no room on its edge. Its target also counts the entries to the loop.
    const auto First = To->getFirstInsertionPt();
    return First == To->end() ? Branch : &*First;
}

bool instrument(Function &F) {
    if (F.isDeclaration() || F.hasFnAttribute(Attribute::Naked) || F.getName() == TriggerName || hasTrigger(F))
        return false;

    // A depth-first search finds the back-edges of irreducible loops too, which LoopInfo would miss.
    using Edge = std::pair<const BasicBlock *, const BasicBlock *>;
    SmallVector<Edge> Found;
    FindFunctionBackedges(F, Found);
    SetVector<Instruction *> Points;
    for (const auto &[From, To] : SetVector<Edge>(Found.begin(), Found.end()))
        Points.insert(pointOnEdge(const_cast<BasicBlock *>(From), const_cast<BasicBlock *>(To)));

    for (Instruction *Point : Points) {
        CallInst *Call = IRBuilder<>(Point).CreateCall(declareTrigger(*F.getParent()));
        Call->setCallingConv(CallingConv::PreserveAll);
        // The return address names the back-edge, so the code generator must not fold two calls into one.
        Call->addFnAttr(Attribute::NoMerge);
    }
    return !Points.empty();
}

struct TriggerPass : PassInfoMixin<TriggerPass> {
    static PreservedAnalyses run(Module &M, ModuleAnalysisManager &) {
        bool Changed = false;
        if (isSupported(M))
            for (Function &F : M)
                Changed |= instrument(F);
        return Changed ? PreservedAnalyses::none() : PreservedAnalyses::all();
    }

    // Run at -O0 too.
    static bool isRequired() { return true; }
};

void registerCallbacks(PassBuilder &Builder) {
    Builder.registerOptimizerLastEPCallback([](ModulePassManager &Passes, auto...) { Passes.addPass(TriggerPass()); });
    Builder.registerPipelineParsingCallback([](StringRef Name, ModulePassManager &Passes, auto) {
        if (Name == PassName)
            Passes.addPass(TriggerPass());
        return Name == PassName;
    });
}

} // namespace

extern "C" LLVM_ATTRIBUTE_WEAK PassPluginLibraryInfo llvmGetPassPluginInfo() {
    return {LLVM_PLUGIN_API_VERSION, PassName, "1", registerCallbacks};
}
