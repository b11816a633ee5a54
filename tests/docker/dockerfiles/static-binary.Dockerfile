FROM debian-test:12 AS Build
COPY src/main.c /src/
RUN gcc -O2 -s -o /src/hello /src/main.c

FROM debian-test:12
COPY --from=build /src/hello /usr/local/bin/
RUN hello > /greeting
ENTRYPOINT ["hello"]
