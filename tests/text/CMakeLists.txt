rankwise_test(text SOURCES tokenizer_test.cpp USES text)
