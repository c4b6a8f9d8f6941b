cinch_library(tools
  USES cinch_inference cinch_launch
  PRIVATE Boost::headers Eigen3::Eigen nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX)

# The binary holds the modelling files, as pairs of a name and a text.
file(GLOB python_files CONFIGURE_DEPENDS convert/pytorch/*.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${python_files})
set(modeling "")
foreach(path ${python_files})
  cmake_path(GET path FILENAME name)
  file(READ ${path} text)
  string(APPEND modeling "{\"${name}\", R\"python(${text})python\"},\n")
endforeach()
file(CONFIGURE OUTPUT modeling_files.inc CONTENT "@modeling@" @ONLY)

# It also holds the report's page. The second name is that of version 1, in conda-forge's r-dygraphs.
find_file(CINCH_DYGRAPHS NAMES dygraph.min.js dygraph-combined.js PATHS /usr/share/javascript/dygraphs
          DOC "The script of dygraphs, which draws the curves of cinch report")
if(NOT CINCH_DYGRAPHS)
  message(WARNING "cinch report will draw no curves of runs without dygraphs. Install libjs-dygraphs, or give "
                  "-DCINCH_DYGRAPHS=dygraph.min.js.")
endif()
set(page "")
set(names kStyle kCurvesHtml kCurvesScript kDygraphs)
set(paths report/page/style.css report/page/curves.html report/page/curves.js "${CINCH_DYGRAPHS}")
foreach(name path IN ZIP_LISTS names paths)
  set(text "")
  if(path)
    file(READ ${path} text)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  endif()
  string(APPEND page "const std::string_view ${name} = R\"page(${text})page\";\n")
endforeach()
file(CONFIGURE OUTPUT report_page.inc CONTENT "@page@" @ONLY)

# And the program that renders chat templates.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS chat/render.py)
file(READ chat/render.py text)
file(CONFIGURE OUTPUT chat_renderer.inc CONTENT "R\"python(@text@)python\"\n" @ONLY)
target_include_directories(cinch_tools PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
