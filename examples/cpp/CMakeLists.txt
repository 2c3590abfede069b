cmake_minimum_required(VERSION 3.25)
project(blockscale_example LANGUAGES CXX)

find_package(blockscale REQUIRED)
add_executable(linear linear.cpp)
target_link_libraries(linear PRIVATE blockscale::blockscale)
