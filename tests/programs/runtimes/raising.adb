--  Raises and handles two exceptions through hot frames.
with Ada.Command_Line;
with Interfaces; use Interfaces;

procedure Raising is
   type Round is access function (Seed : Unsigned_64) return Unsigned_64
     with Convention => C;
   function Host_Rounds (One : Round) return Integer
     with Import, Convention => C, External_Name => "host_rounds";
   procedure Met
     with Import, Convention => C, External_Name => "met_here";

   Odd, Even : exception;

   function Grind (Seed : Unsigned_64; Depth : Natural) return Unsigned_64
     with No_Inline;
   function One_Round (Seed : Unsigned_64) return Unsigned_64
     with Convention => C;

   function Grind (Seed : Unsigned_64; Depth : Natural) return Unsigned_64 is
      Value : Unsigned_64 := Seed;
   begin
      for Step in Unsigned_64 range 1 .. 20_000 loop
         Value := (Value xor Shift_Right (Value, 29)) * 1_000_003 + Step;
      end loop;
      Met;
      if Depth > 0 then
         return Grind (Value, Depth - 1) + 1;
      elsif Value mod 2 = 0 then
         raise Even;
      end if;
      raise Odd;
   exception
      when Odd =>
         if Depth < 2 then
            raise;
         end if;
         return Seed + 70_000;
   end Grind;

   function One_Round (Seed : Unsigned_64) return Unsigned_64 is
      Value : Unsigned_64 := Seed;
   begin
      for Step in Unsigned_64 range 1 .. 4 loop
         begin
            Value := Grind (Value, 3);
         exception
            when Even =>
               Value := Value + Step;
         end;
      end loop;
      return Value;
   end One_Round;
begin
   Ada.Command_Line.Set_Exit_Status
     (Ada.Command_Line.Exit_Status (Host_Rounds (One_Round'Access)));
end Raising;
