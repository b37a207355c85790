"""The headers as a Conan 2 package: `conan create . -s compiler.cppstd=20`."""

import os
import re

from conan import ConanFile
from conan.tools.build import check_min_cppstd
from conan.tools.files import copy, load


class Usbrdma(ConanFile):
    name = "usbrdma"
    description = "One channel over every link between two machines"
    license = "MIT"
    package_type = "header-library"
    settings = "compiler"
    exports_sources = "include/*", "LICENSE"
    test_package_folder = "packaging/test_package"
    no_copy_source = True

    def set_version(self) -> None:
        project = load(self, os.path.join(self.recipe_folder, "meson.build"))
        self.version = re.findall(r"\bversion: '([\d.]+)'", project)[0]

    def validate(self) -> None:
        check_min_cppstd(self, 20)

    def package_id(self) -> None:
        self.info.clear()

    def package(self) -> None:
        copy(self, "include/*", self.source_folder, self.package_folder)
        copy(self, "LICENSE", self.source_folder, os.path.join(self.package_folder, "licenses"))

    def package_info(self) -> None:
        self.cpp_info.bindirs = []
        self.cpp_info.libdirs = []
        # rdma-core must be the system's, because a device's provider library must match it.
        self.cpp_info.system_libs = ["uring", "ibverbs", "pthread"]
