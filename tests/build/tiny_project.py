"""A kernel that compiles in an instant, in the place of the real ones."""

from build_tools import kernels

KERNEL = """#include "value.h"
#define QUOTE(path) #path
#define QUOTED(path) QUOTE(path)
#include QUOTED(FAR_FAMILY_HEADER)
#define KERNEL extern "C" __attribute__((global)) void
KERNEL lean(int *out) { *out = FAR_HEAD_SIZE + VALUE + kFamily; }
KERNEL hungry(int *out) {
  volatile int table[300];
  table[out[1]] = 1;
  *out = table[out[2]];
}
"""


class Project:
    def __init__(self, root, llvm, nvcc=None):
        self.sources, self.folder, self.llvm, self.nvcc = root / "kernels", root / "build", llvm, nvcc
        self.write("matrix/forward.hip", KERNEL)
        for family in ("rdna3", "rdna4", "nvidia"):
            self.set_family(family, 0)
        self.write("hopper/family.h", '#include "arch/nvidia.h"\n')
        self.set_value(1)

    def write(self, name, text):
        (self.sources / name).parent.mkdir(parents=True, exist_ok=True)
        (self.sources / name).write_text(text)

    def set_value(self, value):
        self.write("value.h", f"#define VALUE {value}\n")

    def set_family(self, family, value):
        self.write(f"arch/{family}.h", f"constexpr int kFamily = {value};\n")

    def build(self, *targets, sizes=(32,)):
        subset = {"sources": ["forward", "forward_t1"], "dtypes": ["fp16"], "sizes": sizes}
        tools = {"llvm": self.llvm, "nvcc": self.nvcc}
        return kernels.build_code_objects(targets or ["gfx1100"], self.folder, **subset, kernels=self.sources, **tools)

    def image(self, target="gfx1100"):
        return self.build(target)[0].path.read_bytes()

    def build_time(self):
        """The object file is never cached, so it shows whether the steps ran."""
        return self.build()[0].path.with_suffix(".o").stat().st_mtime_ns
