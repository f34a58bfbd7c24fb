foreach(directory model measure sweep report)
  add_subdirectory(${directory})
endforeach()
