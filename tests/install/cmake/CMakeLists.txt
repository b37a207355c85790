cmake_minimum_required(VERSION 3.16)
project(two_lanes CXX)

find_package(usbrdma 0.1 REQUIRED)
add_executable(two_lanes ../two_lanes.cpp)
target_link_libraries(two_lanes PRIVATE usbrdma::usbrdma)
