# The static libraries come first: they spare the program two dependencies at run time.
find_path(PCRE2_INCLUDE_DIR pcre2.h REQUIRED)
find_library(PCRE2_LIBRARY NAMES libpcre2-8.a pcre2-8 NAMES_PER_DIR REQUIRED)
find_path(UTF8PROC_INCLUDE_DIR utf8proc.h REQUIRED)
find_library(UTF8PROC_LIBRARY NAMES libutf8proc.a utf8proc NAMES_PER_DIR REQUIRED)

rankwise_library(text
  SOURCES added_tokens.cpp bpe.cpp components.cpp pipeline.cpp regex.cpp tiktoken.cpp tokenizer.cpp
          tokenizer_config.cpp unicode.cpp
  USES core
  PRIVATE ${PCRE2_LIBRARY} ${UTF8PROC_LIBRARY})
target_include_directories(rankwise_text SYSTEM PRIVATE ${PCRE2_INCLUDE_DIR} ${UTF8PROC_INCLUDE_DIR})
