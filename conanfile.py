"""The Conan 2 package: `conan create . -s compiler.cppstd=20 [-o "&:header_only=False"]`."""

import os
import re

from conan import ConanFile
from conan.tools.build import check_min_cppstd
from conan.tools.cmake import CMake
from conan.tools.files import copy, load


class Usbrdma(ConanFile):
    name = "usbrdma"
    description = "One channel over every link between two machines"
    license = "MIT"
    settings = "os", "arch", "compiler", "build_type"
    options = {"header_only": [True, False]}
    default_options = {"header_only": True}
    generators = "CMakeToolchain"
    exports_sources = "include/*", "src/*", "CMakeLists.txt", "LICENSE"
    test_package_folder = "packaging/test_package"
    no_copy_source = True

    def set_version(self) -> None:
        project = load(self, os.path.join(self.recipe_folder, "meson.build"))
        self.version = re.findall(r"\bversion: '([\d.]+)'", project)[0]

    def configure(self) -> None:
        self.package_type = "header-library" if self.options.header_only else "static-library"

    def validate(self) -> None:
        check_min_cppstd(self, 20)

    def package_id(self) -> None:
        if self.info.options.header_only:
            self.info.clear()

    def build(self) -> None:
        if not self.options.header_only:
            cmake = CMake(self)
            cmake.configure()
            cmake.build(target="usbrdma_compiled")

    def package(self) -> None:
        copy(self, "include/*", self.source_folder, self.package_folder)
        copy(self, "libusbrdma.a", self.build_folder, os.path.join(self.package_folder, "lib"))
        copy(self, "LICENSE", self.source_folder, os.path.join(self.package_folder, "licenses"))

    def package_info(self) -> None:
        self.cpp_info.bindirs = []
        if self.options.header_only:
            self.cpp_info.libdirs = []
        else:
            self.cpp_info.libs = ["usbrdma"]
            self.cpp_info.defines = ["USBRDMA_SEPARATE_COMPILATION"]
            self.cpp_info.set_property("cmake_target_aliases", ["usbrdma::compiled"])
        # rdma-core must be the system's, because a device's provider library must match it.
        self.cpp_info.system_libs = ["uring", "ibverbs", "pthread"]
