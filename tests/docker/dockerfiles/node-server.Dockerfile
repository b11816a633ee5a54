FROM debian-test:12
ENV NODE_ENV production
WORKDIR /usr/src/app
COPY src/*.js .
RUN node server.js > started
EXPOSE 3000 9229/tcp 5353/UDP 8000-8002
HEALTHCHECK --interval=1m30s --timeout=500ms --retries=3 CMD node -e "process.exit(0)" || exit 1
CMD [ "node", "server.js" ]
