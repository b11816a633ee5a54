FROM debian-test:12
COPY ["tests/data/input 1.csv", "/with space/out put.csv"]
COPY tests/data/résumé.txt /données/
COPY long /long
WORKDIR "/quoted dir"
RUN touch "$(printf 'tab\there')" -- -dash '*'
