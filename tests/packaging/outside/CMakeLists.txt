cmake_minimum_required(VERSION 3.16)
project(outside C)

find_package(PkgConfig REQUIRED)
pkg_check_modules(covey REQUIRED IMPORTED_TARGET covey)

add_executable(move_tensor move_tensor.c)
target_link_libraries(move_tensor PkgConfig::covey)
