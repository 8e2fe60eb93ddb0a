// Client streams one answer from a stopline server.
//
// An answer that runs out of budget is resumed in a further call. Ctrl-C steers it to the end of its sentence, and a
// second Ctrl-C quits. With -tool, the model answers by calling a tool. The exit status is 0 for a whole answer, 3 for
// a truncated one, and 1 for an error.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"math"
	"os"
	"os/signal"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/proto"

	pb "example/client/gen/stopline/v1"
)

var weather = &pb.Tool{
	Name:        "get_weather",
	Description: "The weather in a city.",
	Parameters: `{
		"type": "object",
		"properties": {"city": {"type": "string"}},
		"required": ["city"],
		"additionalProperties": false
	}`,
}

func main() {
	address := flag.String("address", "127.0.0.1:50051", "the server's gRPC address")
	budget := flag.Uint("max-tokens", 64, "the budget of each call")
	resumes := flag.Uint("resumes", 3, "how often to resume an answer that runs out of budget")
	tool := flag.Bool("tool", false, "answer with one call of "+weather.Name)
	flag.Parse()
	log.SetFlags(0)
	if flag.NArg() != 1 || *budget > math.MaxUint32 {
		log.Fatal("usage: client [-address HOST:PORT] [-max-tokens N] [-resumes N] [-tool] QUESTION")
	}

	connection, err := grpc.NewClient(*address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		log.Fatal(err)
	}
	defer connection.Close()
	client := pb.NewGenerationServiceClient(connection)

	interrupted, restoreCtrlC := signal.NotifyContext(context.Background(), os.Interrupt)
	context.AfterFunc(interrupted, restoreCtrlC)

	start := &pb.Start{
		Input:     &pb.Start_Chat{Chat: &pb.Chat{Messages: []*pb.ChatMessage{{Role: "user", Content: flag.Arg(0)}}}},
		Sampling:  &pb.Sampling{Temperature: proto.Float32(0)},
		Stopping:  &pb.Stopping{MaxTokens: proto.Uint32(uint32(*budget)), FailOnTruncation: proto.Bool(false)},
		Resumable: true,
	}
	if *tool {
		start.Tools = &pb.Tools{
			Definitions: []*pb.Tool{weather},
			Choice:      pb.ToolChoice_TOOL_CHOICE_REQUIRED,
			Parallel:    proto.Bool(false),
		}
	}
	for resumed := uint(0); ; resumed++ {
		finish, err := generate(interrupted, client, start)
		if err != nil {
			log.Fatal(err)
		}
		outOfBudget := finish.Reason == pb.FinishReason_FINISH_REASON_MAX_TOKENS
		if outOfBudget && resumed < *resumes && interrupted.Err() == nil {
			start.Input = &pb.Start_ResumeToken{ResumeToken: finish.ResumeToken}
			continue
		}
		// The server held this text back for a resume, and there will be none. A landed answer ends before it.
		if !finish.Landed {
			fmt.Print(finish.HeldText)
		}
		fmt.Println()
		// Completing a cut call could change what it does, so it is reported and never run.
		if cut := finish.CutCall; cut != nil {
			log.Printf("a tool call was cut: %q", cut.Text)
		}
		log.Printf("[%s truncated=%t landed=%t resumed=%d]", finish.Reason, finish.Truncated, finish.Landed, resumed)
		if finish.Truncated || finish.ReasoningOpen {
			os.Exit(3)
		}
		return
	}
}

// generate makes one call and prints its text as it comes. Once wrapUp is done, it steers the answer to a clean end.
func generate(wrapUp context.Context, client pb.GenerationServiceClient, start *pb.Start) (*pb.Finish, error) {
	// The call does not run under wrapUp: cancelling a call loses its Finish.
	stream, err := client.Generate(context.Background())
	if err != nil {
		return nil, err
	}
	// Send gives io.EOF if the call has ended, and Recv then says why.
	if err := stream.Send(&pb.GenerateRequest{Kind: &pb.GenerateRequest_Start{Start: start}}); err != nil && err != io.EOF {
		return nil, err
	}
	stopSteering := context.AfterFunc(wrapUp, func() {
		_ = stream.Send(&pb.GenerateRequest{Kind: &pb.GenerateRequest_Steer{Steer: &pb.Steer{WrapUp: true}}})
	})
	defer stopSteering()

	var finish *pb.Finish
	for {
		reply, err := stream.Recv()
		switch {
		case err == io.EOF && finish != nil:
			return finish, nil
		case err == io.EOF:
			return nil, errors.New("the stream ended without a Finish")
		case err != nil:
			return nil, err
		}
		switch kind := reply.Kind.(type) {
		case *pb.GenerateResponse_Started:
			for _, warning := range kind.Started.Warnings {
				log.Print("warning: ", warning)
			}
		case *pb.GenerateResponse_Delta:
			fmt.Print(kind.Delta.Text)
			// Each comes once, and whole, even if it began before a resume.
			for _, call := range kind.Delta.ToolCalls {
				fmt.Printf("%s(%s)", call.Name, call.Arguments)
			}
		case *pb.GenerateResponse_Finish:
			finish = kind.Finish
		}
	}
}
