"""Builds and runs a program of tests/install against the package."""

import os

from conan import ConanFile
from conan.tools.build import can_run
from conan.tools.cmake import CMake, cmake_layout


class TwoLanes(ConanFile):
    settings = "os", "arch", "compiler", "build_type"
    generators = "CMakeDeps", "CMakeToolchain"

    def requirements(self) -> None:
        self.requires(self.tested_reference_str)

    def header_only(self) -> bool:
        return bool(self.dependencies["usbrdma"].options.header_only)

    def layout(self) -> None:
        cmake_layout(self, src_folder="../../tests/install/cmake")

    def build(self) -> None:
        cmake = CMake(self)
        cmake.configure({"WITHOUT_HEADER_ONLY": not self.header_only()})
        cmake.build()

    def test(self) -> None:
        if can_run(self):
            program = "dependencies" if self.header_only() else "two_lanes"
            self.run(os.path.join(self.cpp.build.bindir, program), env="conanrun")
